//! A place in a YAML document, which knows its path for messages.

use serde_json::Value;

use crate::{Error, Result, text};

#[derive(Clone)]
pub struct Node<'a> {
    pub value: &'a Value,
    path: String,
}

impl<'a> Node<'a> {
    pub fn root(value: &'a Value) -> Self {
        Self { value, path: String::new() }
    }

    pub fn path(&self) -> &str {
        if self.path.is_empty() { "the document" } else { &self.path }
    }

    pub fn error(&self, problem: impl std::fmt::Display) -> Error {
        Error::input(format!("{} {problem}", self.path()))
    }

    fn expected(&self, what: &str) -> Error {
        self.error(format!("must be {what}, not {}", self.value)).hint("correct that value")
    }

    fn child(&self, key: &str, value: &'a Value) -> Self {
        Self { value, path: if self.path.is_empty() { key.into() } else { format!("{}.{key}", self.path) } }
    }

    /// A key that is absent and one that is null or empty are the same.
    pub fn get(&self, key: &str) -> Option<Self> {
        let is_empty = |value: &Value| value.is_null() || value == "" || value.as_array().is_some_and(Vec::is_empty);
        self.value.get(key).filter(|value| !is_empty(value)).map(|value| self.child(key, value))
    }

    pub fn require(&self, key: &str) -> Result<Self> {
        self.get(key).ok_or_else(|| self.error(format!("has no `{key}`")).hint(format!("add `{key}` there")))
    }

    pub fn fields(&self) -> Result<Vec<(&'a str, Self)>> {
        let fields = self.value.as_object().ok_or_else(|| self.expected("a mapping of keys to values"))?;
        Ok(fields.iter().map(|(key, value)| (key.as_str(), self.child(key, value))).collect())
    }

    pub fn items(&self) -> Result<Vec<Self>> {
        let items = self.value.as_array().filter(|items| !items.is_empty());
        let items = items.ok_or_else(|| self.expected("a list with at least one entry"))?;
        Ok(items
            .iter()
            .enumerate()
            .map(|(index, value)| Self { value, path: format!("{}[{index}]", self.path) })
            .collect())
    }

    pub fn text(&self) -> Result<String> {
        match self.value {
            Value::String(text) => Ok(text.clone()),
            // A folder may be called `1000`.
            Value::Number(number) => Ok(number.to_string()),
            _ => Err(self.expected("text")),
        }
    }

    /// YAML 1.1 reads `1e-4` as text and `yes` as true, and mergekit accepts both as numbers.
    pub fn number(&self) -> Result<f64> {
        let number = match self.value {
            Value::Bool(flag) => Some(f64::from(*flag)),
            Value::String(text) => match text.trim().to_lowercase().as_str() {
                "true" | "yes" | "on" => Some(1.0),
                "false" | "no" | "off" => Some(0.0),
                digits => digits.parse().ok(),
            },
            other => other.as_f64(),
        };
        number.filter(|number| number.is_finite()).ok_or_else(|| self.expected("a number or a boolean"))
    }

    pub fn count(&self) -> Result<usize> {
        let whole = self.number().ok().filter(|number| (0.0..1e9).contains(number) && number.fract() == 0.0);
        whole.map(|number| number as usize).ok_or_else(|| self.expected("a whole number that is not negative"))
    }

    /// Refuses a near miss of a known key, since ignoring it would build the wrong model. Other
    /// strays, which published recipes carry, only get a warning.
    pub fn check_keys(&self, known: &[&str], warnings: &mut Vec<String>) -> Result<()> {
        for (key, node) in self.fields()?.into_iter().filter(|(key, _)| !known.contains(key)) {
            if let Some(meant) = text::near_miss(key, known.iter().copied()) {
                return Err(Error::input(format!("unknown key {}", node.path)).hint(format!("did you mean `{meant}`?")));
            }
            warnings.push(format!("{} has no effect and is ignored", node.path));
        }
        Ok(())
    }
}
