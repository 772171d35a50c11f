//! Reaching S3 and Azure with the credentials that the environment gives.
//!
//! With none, object_store would ask the metadata service of the machine. That is done only where the user says so.

use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::path::Path;
use object_store::{ObjectStore, RetryConfig};
use url::Url;

use super::Bucket;
use crate::copy::error::{Could, Result, refusal};

pub const CHECK_ACCESS: &str = "Check the bucket or container, the endpoint, the region and the credentials.";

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
                Some((path, token)) => {
                    (path, MicrosoftAzureBuilder::from_env().with_config(AzureConfigKey::SasKey, token))
                }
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

/// The default goes on for three minutes with a store that is not there.
fn retries() -> RetryConfig {
    RetryConfig { max_retries: 6, retry_timeout: Duration::from_secs(60), ..RetryConfig::default() }
}

fn no_credentials(root: &str, variables: &str) -> crate::Failure {
    let hint = format!("Set {variables}. Or pass --cloud-identity to ask this machine's metadata service for them.");
    refusal(format!("there are no credentials for {root}"), hint)
}

fn s3(root: &str, may_ask_cloud: bool) -> Result<Arc<dyn ObjectStore>> {
    use AmazonS3ConfigKey::{AccessKeyId, Endpoint, RoleArn, S3Endpoint, SkipSignature, WebIdentityTokenFile};

    let builder = AmazonS3Builder::from_env().with_url(root).with_retry(retries());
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
    for (name, value) in connection.split(';').filter_map(|setting| setting.split_once('=')) {
        builder = match name.trim() {
            "AccountName" => builder.with_config(AccountName, value),
            "AccountKey" => builder.with_config(AccessKey, value),
            "SharedAccessSignature" => builder.with_config(SasKey, value),
            "BlobEndpoint" => builder.with_config(Endpoint, value),
            _ => builder,
        };
    }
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
    let is_plain = value(Endpoint).is_some_and(|endpoint| endpoint.starts_with("http://"));
    Ok(Arc::new(builder.with_url(root).with_retry(retries()).with_allow_http(is_plain).build().could("reach", root)?))
}
