//! The gate's rules, as `scruple.toml` states them.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::record::Identity;
use crate::{Error, Result, text};

pub const FILE: &str = "scruple.toml";

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Size(pub u64);

impl TryFrom<toml::Value> for Size {
    type Error = String;

    fn try_from(value: toml::Value) -> std::result::Result<Self, String> {
        let number = value.as_float().or(value.as_integer().map(|whole| whole as f64)).map(|number| number.to_string());
        text::parse_size(number.as_deref().or(value.as_str()).unwrap_or_default()).map(Self)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rules {
    pub max_size: Option<Size>,
    /// The loss, in percentage points, that the tasks must rule out.
    pub margin: Option<f64>,
    /// The statuses of evidence that count.
    pub identities: Option<Vec<Identity>>,
    /// Above this KLD, a build needs task evidence.
    pub kld_needs_tasks: Option<f64>,
    /// The loosest `--norm-margin` of a verification that counts.
    pub norm_margin: Option<f64>,
    /// A revision that each build is also measured against.
    pub anchor: Option<String>,
    /// Reviews and waivers count only in commits signed by one of these keys.
    pub signers: Option<Vec<String>>,
    /// Other rules for a path, or for a folder of them.
    #[serde(default)]
    pub paths: BTreeMap<String, Rules>,
}

impl Rules {
    /// `name` is for messages.
    pub fn parse(bytes: &[u8], name: &str) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct File {
            #[serde(default)]
            gate: Rules,
        }
        let invalid = |why: String| {
            Error::input(format!("{name} is not a valid policy")).cause(why).hint("docs/gate.md lists the settings")
        };
        let text = text::decode(bytes, name)?;
        let File { mut gate } = toml::from_str(&text).map_err(|error: toml::de::Error| {
            let line = error.span().map_or(1, |span| 1 + text[..span.start].matches('\n').count());
            invalid(format!("line {line}: {}", error.message()))
        })?;
        let all = || [&gate].into_iter().chain(gate.paths.values());
        if all()
            .flat_map(|rules| [rules.margin, rules.kld_needs_tasks, rules.norm_margin])
            .flatten()
            .any(|number| !(0.0..=100.0).contains(&number))
        {
            return Err(invalid("margin, kld_needs_tasks and norm_margin go from 0 to 100".into()));
        }
        if gate.paths.iter().any(|(path, rules)| !rules.paths.is_empty() || path.contains(['*', '?'])) {
            return Err(invalid(
                "each entry of `paths` names one file or folder, without wildcards or paths of its own".into(),
            ));
        }
        // In this form a folder sorts before what lies in it.
        let tidy =
            |path: String| path.split('/').filter(|part| !["", "."].contains(part)).collect::<Vec<_>>().join("/");
        gate.paths = gate.paths.into_iter().map(|(path, rules)| (tidy(path), rules)).collect();
        Ok(gate)
    }

    /// The entry for the nearest folder wins, setting by setting.
    #[must_use]
    pub fn for_path(&self, path: &str) -> Self {
        let covers = |folder: &str| std::path::Path::new(path).starts_with(folder);
        let overlay = |outer: Self, inner: Self| Self {
            max_size: inner.max_size.or(outer.max_size),
            margin: inner.margin.or(outer.margin),
            identities: inner.identities.or(outer.identities),
            kld_needs_tasks: inner.kld_needs_tasks.or(outer.kld_needs_tasks),
            norm_margin: inner.norm_margin.or(outer.norm_margin),
            anchor: inner.anchor.or(outer.anchor),
            signers: inner.signers.or(outer.signers),
            paths: BTreeMap::new(),
        };
        self.paths
            .iter()
            .filter(|(folder, _)| covers(folder))
            .map(|(_, rules)| rules.clone())
            .fold(overlay(self.clone(), Self::default()), overlay)
    }
}
