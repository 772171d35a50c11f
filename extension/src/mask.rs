//! The update mask: a bit per captured column, as one big-endian number whose lowest bit is the first column.

/// Replaces `mask` with the one that has these bits, first column first.
pub fn fill(mask: &mut Vec<u8>, bits: impl ExactSizeIterator<Item = bool>) {
    let length = bits.len().div_ceil(8);
    mask.clear();
    mask.resize(length, 0);
    for (column, is_set) in bits.enumerate() {
        mask[length - 1 - column / 8] |= u8::from(is_set) << (column % 8);
    }
}

/// The columns that are in either mask. A shorter one is from before columns were added.
pub fn union(one: &[u8], other: &[u8]) -> Vec<u8> {
    let (longer, shorter) = if one.len() >= other.len() { (one, other) } else { (other, one) };
    let mut union = longer.to_vec();
    for (byte, added) in union.iter_mut().rev().zip(shorter.iter().rev()) {
        *byte |= added;
    }
    union
}
