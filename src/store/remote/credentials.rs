//! Finds S3 keys, region and endpoint where the AWS tools do. None of them is ever read from a repository.

use std::path::PathBuf;
use std::time::Duration;

use object_store::ClientOptions;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};

use crate::{Error, Result};

/// Variables that name some other way of getting keys.
const OTHER_SOURCES: [&str; 3] =
    ["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"];

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The profile's settings, with those of the credentials file first.
fn profile(name: &str) -> Result<Vec<(String, String)>> {
    let mut settings = Vec::new();
    for (file, usual, section) in [
        ("AWS_SHARED_CREDENTIALS_FILE", "credentials", name.into()),
        ("AWS_CONFIG_FILE", "config", format!("profile {name}")),
    ] {
        let path = variable(file).map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".aws").join(usual)));
        let Some(path) = path.filter(|path| path.is_file()) else { continue };
        let sections = ini::Ini::load_from_str_noescape(&crate::text::read(&path)?).map_err(|error| {
            Error::input(format!("{} cannot be read at line {}", path.display(), error.line)).hint("correct the file")
        })?;
        let own = sections.section(Some(section)).or(sections.section(Some(name)));
        settings.extend(
            own.into_iter().flat_map(|own| own.iter()).map(|(key, value)| (key.to_lowercase(), value.to_owned())),
        );
    }
    Ok(settings)
}

pub fn builder() -> Result<AmazonS3Builder> {
    // A slow link needs longer for a pack than any fixed limit, so only silence times out.
    let options = ClientOptions::new().with_timeout_disabled().with_read_timeout(Duration::from_secs(300));
    let (mut builder, name) = (AmazonS3Builder::from_env(), variable("AWS_PROFILE").unwrap_or("default".into()));
    let has_keys = variable("AWS_ACCESS_KEY_ID").is_some();
    for (setting, value) in profile(&name)? {
        let key = match setting.as_str() {
            "region" => Key::Region,
            "endpoint_url" => Key::Endpoint,
            "aws_access_key_id" if !has_keys => Key::AccessKeyId,
            "aws_secret_access_key" if !has_keys => Key::SecretAccessKey,
            "aws_session_token" if !has_keys => Key::Token,
            _ => continue,
        };
        if builder.get_config_value(&key).is_none() {
            builder = builder.with_config(key, value);
        }
    }
    // With no keys, the client would ask the instance metadata service without being told to.
    let may_ask = variable("AWS_EC2_METADATA_DISABLED").is_some_and(|disabled| disabled == "false")
        || builder.get_config_value(&Key::SkipSignature).is_some_and(|skips| skips == "true")
        || OTHER_SOURCES.into_iter().any(|name| variable(name).is_some());
    if builder.get_config_value(&Key::AccessKeyId).is_none() && !may_ask {
        return Err(Error::environment(format!("there are no AWS keys in the environment or in the profile {name}"))
            .hint("set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE; AWS_EC2_METADATA_DISABLED=false uses an instance's role"));
    }
    let is_plain = [Key::S3Endpoint, Key::Endpoint]
        .iter()
        .find_map(|key| builder.get_config_value(key))
        .is_some_and(|url| url.starts_with("http://"));
    Ok(builder.with_client_options(options.with_allow_http(is_plain)))
}
