//! Reading and writing big-endian fields.

/// Bytes that are not what their format promises.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    /// The data ends inside a field.
    #[error("the data is cut off")]
    CutOff,
    /// A tag that the format does not define.
    #[error("unknown {what} 0x{tag:02x}")]
    UnknownTag {
        /// What the tag should have named.
        what: &'static str,
        /// The byte found.
        tag: u8,
    },
    /// Written by a later release.
    #[error("the data has format version {0}, which this release cannot read")]
    NewerVersion(u8),
    /// Anything else.
    #[error("{0}")]
    Malformed(String),
}

/// The part of a buffer that has not been read yet.
#[derive(Clone, Debug)]
pub(crate) struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], FormatError> {
        let (field, rest) = self.0.split_first_chunk().ok_or(FormatError::CutOff)?;
        self.0 = rest;
        Ok(*field)
    }

    pub fn u8(&mut self) -> Result<u8, FormatError> {
        self.array().map(u8::from_be_bytes)
    }

    pub fn u16(&mut self) -> Result<u16, FormatError> {
        self.array().map(u16::from_be_bytes)
    }

    pub fn u32(&mut self) -> Result<u32, FormatError> {
        self.array().map(u32::from_be_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, FormatError> {
        self.array().map(u64::from_be_bytes)
    }

    /// Bytes that follow their length.
    pub fn counted(&mut self) -> Result<&'a [u8], FormatError> {
        let length = self.u32()? as usize;
        self.0.split_off(..length).ok_or(FormatError::CutOff)
    }

    /// Bytes that end at a zero.
    pub fn terminated(&mut self) -> Result<&'a [u8], FormatError> {
        let text = std::ffi::CStr::from_bytes_until_nul(self.0).map_err(|_| FormatError::CutOff)?.to_bytes();
        self.0 = &self.0[text.len() + 1..];
        Ok(text)
    }

    /// Reads with `parse` until the data ends, or up to the first error.
    pub fn repeat<T>(
        mut self,
        mut parse: impl FnMut(&mut Self) -> Result<T, FormatError>,
    ) -> impl Iterator<Item = Result<T, FormatError>> {
        std::iter::from_fn(move || (!self.is_empty()).then(|| parse(&mut self).inspect_err(|_| self.0 = &[])))
    }
}

/// The counterpart of [`Cursor::counted`]. No value, message or batch reaches 4 GB.
pub(crate) fn put_counted(out: &mut Vec<u8>, bytes: &[u8]) {
    out.extend((bytes.len() as u32).to_be_bytes());
    out.extend_from_slice(bytes);
}
