//! How the library tells its caller about long work, without printing.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Bytes,
    Steps,
}

/// Receives progress and warnings. Tasks do not overlap; `advance` comes from any thread.
pub trait Progress: Send + Sync {
    fn begin(&self, _label: &str, _total: u64, _unit: Unit) {}
    fn advance(&self, _amount: u64) {}
    fn end(&self) {}
    fn warn(&self, _message: &str) {}
    /// Says what is about to happen.
    fn note(&self, _message: &str) {}
}

/// Ignores everything.
pub struct Silent;

impl Progress for Silent {}

/// One piece of long work, which ends when it is dropped.
pub struct Task<'a>(&'a dyn Progress);

impl<'a> Task<'a> {
    pub fn begin(progress: &'a dyn Progress, label: &str, total: u64, unit: Unit) -> Self {
        progress.begin(label, total, unit);
        Self(progress)
    }

    pub fn advance(&self, amount: u64) {
        self.0.advance(amount);
    }
}

impl Drop for Task<'_> {
    fn drop(&mut self) {
        self.0.end();
    }
}
