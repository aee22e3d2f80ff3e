//! One error type: what went wrong, why, and what to do next.

use std::{fmt, io, path::Path};

/// The result of every fallible function in this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// Whose problem an error is. The command line maps this to an exit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Bad usage or bad input, or a refusal. Nothing was changed.
    Input,
    /// Stored data does not match its hash.
    Damage,
    /// The disk, the network or another program failed.
    Environment,
}

#[derive(Clone, Debug)]
pub struct Error {
    pub fault: Fault,
    /// What could not be done, naming the file.
    pub message: String,
    pub cause: Option<String>,
    /// The next step, where there is a useful one.
    pub hint: Option<String>,
}

impl Error {
    fn new(fault: Fault, message: impl Into<String>) -> Self {
        Self { fault, message: message.into(), cause: None, hint: None }
    }

    pub fn input(message: impl Into<String>) -> Self {
        Self::new(Fault::Input, message)
    }

    pub fn damage(message: impl Into<String>) -> Self {
        Self::new(Fault::Damage, message)
    }

    pub fn environment(message: impl Into<String>) -> Self {
        Self::new(Fault::Environment, message)
    }

    #[must_use]
    pub fn cause(mut self, cause: impl fmt::Display) -> Self {
        self.cause = Some(cause.to_string());
        self
    }

    #[must_use]
    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.hint = Some(hint.into());
        self
    }

    /// Puts a new headline on the error; the old one becomes the cause.
    #[must_use]
    pub fn within(self, message: impl Into<String>) -> Self {
        Self { cause: Some(self.to_string()), message: message.into(), ..self }
    }

    pub fn io(verb: &str, path: &Path, source: &io::Error) -> Self {
        use io::ErrorKind::*;
        let message = format!("cannot {verb} {}", path.display());
        match source.kind() {
            NotFound | IsADirectory | NotADirectory | InvalidFilename => Self::input(message).hint("check the path"),
            StorageFull | QuotaExceeded | FileTooLarge => {
                Self::environment(message).hint("free some space there, then run the command again")
            }
            PermissionDenied => Self::environment(message).hint("check its permissions"),
            _ => Self::environment(message).hint("check the disk, then run the command again"),
        }
        .cause(source)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.cause.iter().try_for_each(|cause| write!(f, ": {cause}"))
    }
}

impl std::error::Error for Error {}

/// Gives an `io::Error` its action and path where the call happens.
pub trait IoContext<T> {
    fn cannot(self, verb: &str, path: &Path) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn cannot(self, verb: &str, path: &Path) -> Result<T> {
        self.map_err(|source| Error::io(verb, path, &source))
    }
}
