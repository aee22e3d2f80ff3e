//! Finds the other programs that scruple can use.

use std::path::PathBuf;

/// The path in `variable`, or else the program of this name on PATH. A relative entry in PATH is
/// passed over, since it could be a file in a stranger's repository.
pub fn find(name: &str, variable: &str) -> Option<PathBuf> {
    let on_path = || {
        let folders = std::env::var_os("PATH")?;
        std::env::split_paths(&folders)
            .map(|folder| folder.join(name))
            .find(|path| path.is_absolute() && path.is_file())
    };
    std::env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from).or_else(on_path)
}
