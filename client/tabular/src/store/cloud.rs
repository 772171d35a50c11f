//! Reaching S3 and Azure with the credentials that the environment gives.
//!
//! With none, object_store would ask the metadata service of the machine. That is done only where the user says so.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, AzureCredential, MicrosoftAzureBuilder, split_sas};
use object_store::path::Path;
use object_store::{ClientConfigKey, ObjectStore, StaticCredentialProvider};
use pgcdc_error::{Error, Result};
use url::Url;

use super::transport::{Connector, retries};
use crate::error::{Could, refusal};
use crate::pipeline::wait;

pub const CHECK_ACCESS: &str = "Check the bucket or container, the endpoint, the region and the credentials.";

pub const CANNOT_LIST: &str = "Check the name, and the credentials. A role needs s3:ListBucket to read a folder, a \
                               glob or a Delta table, and without it S3 answers for a missing file as for a forbidden \
                               one.";

/// For one request, which may carry 16 MiB beside two others. The default of 30 s would take a fast link.
const TIMEOUT: &str = "10min";

#[derive(Clone)]
pub struct Bucket {
    pub(super) store: Arc<dyn ObjectStore>,
    /// With no path, and no secret.
    pub(super) url: Url,
}

impl Bucket {
    fn is_s3(&self) -> bool {
        self.url.scheme().starts_with("s3")
    }

    /// Whether an object may just be missing. S3 tells that only to a role that may list the whole bucket.
    pub(super) fn may_hide(&self, error: &object_store::Error) -> bool {
        self.is_s3() && matches!(error, object_store::Error::PermissionDenied { .. })
    }

    /// Whether its folder can be listed, and has it.
    pub(super) fn is_listed(&self, path: &Path) -> bool {
        let mut start = path.to_string();
        start.pop();
        let (folder, Ok(start)) = (path.parts().take(path.parts().count() - 1).collect(), Path::parse(start)) else {
            return false;
        };
        let mut names = self.store.list_with_offset(Some(&folder), &start).map_ok(|object| object.location);
        std::iter::from_fn(|| wait(names.next())?.ok()).find(|name| name >= path).as_ref() == Some(path)
    }

    /// For a listing that has failed.
    pub(super) fn advice(&self) -> &'static str {
        if self.is_s3() { CANNOT_LIST } else { CHECK_ACCESS }
    }
}

/// `rest` is what follows `://`.
pub fn connect(scheme: &str, rest: &str, may_ask_cloud: bool) -> Result<(Bucket, Path)> {
    let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
    let root = format!("{scheme}://{host}/");
    let (store, root, path) = match scheme {
        "s3" | "s3a" => (s3(&root, may_ask_cloud)?, root, path.into()),
        "az" | "azure" | "abfs" | "abfss" => {
            (azure(MicrosoftAzureBuilder::from_env(), &root, may_ask_cloud)?, root, path.into())
        }
        "https" if host.ends_with(".core.windows.net") || host.ends_with(".fabric.microsoft.com") => {
            let (path, builder) = match path.split_once('?') {
                Some((path, token)) => (path, with_signature(MicrosoftAzureBuilder::from_env(), token, &root)?),
                None => (path, MicrosoftAzureBuilder::from_env()),
            };
            let (container, path) = path.split_once('/').unwrap_or((path, ""));
            let root = format!("abfss://{container}@{host}/");
            (
                azure(builder, &root, may_ask_cloud)?,
                root,
                percent_encoding::percent_decode_str(path).decode_utf8_lossy(),
            )
        }
        _ => {
            let hint = "Give a path, or a URL with postgresql, s3, az or abfss, or Azure's https address.";
            return Err(refusal(format!("pgcdc does not know {scheme}:// addresses like this one"), hint));
        }
    };
    let url = Url::parse(&root).could("use the address", &root)?;
    Ok((Bucket { store, url }, Path::parse(&path).could("use the path", &path)?))
}

fn no_credentials(root: &str, variables: &str) -> Error {
    let hint = format!("Set {variables}. Or pass --cloud-identity to ask this machine's metadata service for them.");
    refusal(format!("there are no credentials for {root}"), hint)
}

fn s3(root: &str, may_ask_cloud: bool) -> Result<Arc<dyn ObjectStore>> {
    use AmazonS3ConfigKey::{AccessKeyId, Endpoint, RoleArn, S3Endpoint, SkipSignature, WebIdentityTokenFile};

    let timeout = AmazonS3ConfigKey::Client(ClientConfigKey::Timeout);
    let builder = AmazonS3Builder::from_env().with_url(root).with_retry(retries()).with_http_connector(Connector::S3);
    let builder = builder.with_config(timeout, std::env::var("AWS_TIMEOUT").unwrap_or(TIMEOUT.into()));
    let value = |key| builder.get_config_value(&key);
    let has_credentials = value(AccessKeyId).is_some()
        || value(WebIdentityTokenFile).and(value(RoleArn)).is_some()
        || value(SkipSignature).is_some_and(|skip| skip == "true");
    if !has_credentials && !may_ask_cloud {
        return Err(no_credentials(root, "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"));
    }
    let is_plain = value(S3Endpoint).or(value(Endpoint)).is_some_and(|endpoint| endpoint.starts_with("http://"));
    Ok(Arc::new(builder.with_allow_http(is_plain).build().could("reach", root)?))
}

fn azure(mut builder: MicrosoftAzureBuilder, root: &str, may_ask_cloud: bool) -> Result<Arc<dyn ObjectStore>> {
    use AzureConfigKey::*;

    let connection = std::env::var("AZURE_STORAGE_CONNECTION_STRING").unwrap_or_default();
    builder = with_connection_string(builder, &connection);
    builder =
        builder.with_config(Client(ClientConfigKey::Timeout), std::env::var("AZURE_TIMEOUT").unwrap_or(TIMEOUT.into()));
    let value = |key| builder.get_config_value(&key);
    let has_credentials = value(AccessKey).or(value(SasKey)).or(value(Token)).is_some()
        || value(ClientId).and(value(AuthorityId)).and(value(ClientSecret).or(value(FederatedTokenFile))).is_some()
        || [UseEmulator, UseAzureCli, SkipSignature]
            .into_iter()
            .any(|key| value(key).is_some_and(|is_on| is_on == "true"));
    if !has_credentials && !may_ask_cloud {
        let variables = "AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY";
        return Err(no_credentials(root, variables));
    }
    refuse_other_account(root, value(Endpoint).as_deref())?;
    let is_plain = value(Endpoint).is_some_and(|endpoint| endpoint.starts_with("http://"));
    let builder = builder.with_url(root).with_retry(retries()).with_http_connector(Connector::Azure);
    Ok(Arc::new(builder.with_allow_http(is_plain).build().could("reach", root)?))
}

/// An address's own signature comes before whatever the environment has, which may be for another account or give more.
fn with_signature(builder: MicrosoftAzureBuilder, token: &str, root: &str) -> Result<MicrosoftAzureBuilder> {
    let credential = AzureCredential::SASToken(split_sas(token).could("read the signature for", root)?);
    let provider = Arc::new(StaticCredentialProvider::new(credential));
    Ok(builder.with_config(AzureConfigKey::SasKey, token).with_credentials(provider))
}

/// The account in an address such as `https://account.blob.core.windows.net`.
fn account_of(address: &str) -> Option<String> {
    let url = Url::parse(address).ok()?;
    let (account, service) = url.host_str()?.split_once('.')?;
    ["blob.core.", "dfs.core."].iter().any(|known| service.starts_with(known)).then(|| account.into())
}

fn with_connection_string(builder: MicrosoftAzureBuilder, connection: &str) -> MicrosoftAzureBuilder {
    let setting = |wanted| {
        let settings = connection.split(';').filter_map(|setting| setting.split_once('='));
        settings.filter(|(name, _)| name.trim() == wanted).map(|(_, value)| value.to_owned()).next()
    };
    let account = setting("AccountName").or_else(|| account_of(&setting("BlobEndpoint")?));
    let of_suffix = || Some(format!("https://{}.blob.{}", account.as_ref()?, setting("EndpointSuffix")?));
    let settings = [
        (AzureConfigKey::Endpoint, setting("BlobEndpoint").or_else(of_suffix)),
        (AzureConfigKey::AccountName, account),
        (AzureConfigKey::AccessKey, setting("AccountKey")),
        (AzureConfigKey::SasKey, setting("SharedAccessSignature")),
    ];
    settings.into_iter().fold(builder, |builder, (key, value)| match value {
        Some(value) => builder.with_config(key, value),
        None => builder,
    })
}

/// The endpoint would win, and the copy would go to the same path in another account.
fn refuse_other_account(root: &str, endpoint: Option<&str>) -> Result<()> {
    match (account_of(root), endpoint.and_then(account_of)) {
        (Some(named), Some(set)) if named != set => Err(refusal(
            format!("{root} is in account {named}, and the environment's endpoint is that of {set}"),
            "Unset AZURE_STORAGE_CONNECTION_STRING and AZURE_STORAGE_ENDPOINT, or give them this account's.",
        )),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_string_gives_one_account_and_no_other() {
        for (connection, endpoint) in [
            (
                "BlobEndpoint=https://a.blob.core.windows.net/;SharedAccessSignature=sig=x",
                "https://a.blob.core.windows.net/",
            ),
            (
                "AccountName=a;AccountKey=aw==;EndpointSuffix=core.chinacloudapi.cn",
                "https://a.blob.core.chinacloudapi.cn",
            ),
        ] {
            let builder = with_connection_string(MicrosoftAzureBuilder::new(), connection);
            assert_eq!(builder.get_config_value(&AzureConfigKey::AccountName).as_deref(), Some("a"));
            assert_eq!(builder.get_config_value(&AzureConfigKey::Endpoint).as_deref(), Some(endpoint));
            for (root, is_refused) in [
                ("az://c/", false),
                ("abfss://c@a.dfs.core.windows.net/", false),
                ("abfss://c@b.dfs.core.windows.net/", true),
            ] {
                assert_eq!(refuse_other_account(root, Some(endpoint)).is_err(), is_refused, "{root}");
            }
        }
    }
}
