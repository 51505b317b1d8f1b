//! The numbered files of an output that is rotated.

use super::folder_of;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Files in one folder whose names differ only in a number.
#[derive(Clone, Debug)]
pub(crate) struct Series {
    pub folder: PathBuf,
    prefix: OsString,
    /// Numbers are padded with zeros to this many digits.
    width: usize,
    suffix: OsString,
}

impl Series {
    /// For `NAME.EXT`: `NAME_00001.EXT`, `NAME_00002.EXT` and so on.
    pub fn of_capture(path: &Path) -> Self {
        let mut prefix = path.file_stem().unwrap_or_default().to_owned();
        prefix.push("_");
        let mut suffix = OsString::new();
        if let Some(extension) = path.extension() {
            suffix.push(".");
            suffix.push(extension);
        }
        Series { folder: folder_of(path).into(), prefix, width: 5, suffix }
    }

    /// For `NAME`: `NAME.1`, `NAME.2` and so on.
    pub fn of_log(path: &Path) -> Self {
        let mut prefix = path.file_name().unwrap_or_default().to_owned();
        prefix.push(".");
        Series { folder: folder_of(path).into(), prefix, width: 1, suffix: OsString::new() }
    }

    pub fn name(&self, number: u64) -> OsString {
        let mut name = self.prefix.clone();
        name.push(format!("{number:0width$}", width = self.width));
        name.push(&self.suffix);
        name
    }

    pub fn path(&self, number: u64) -> PathBuf {
        self.folder.join(self.name(number))
    }

    /// The number in `name`, if that is spelt exactly as one of this series.
    pub fn number_in(&self, name: &OsStr) -> Option<u64> {
        let rest = name.as_bytes().strip_prefix(self.prefix.as_bytes())?;
        let digits = rest.strip_suffix(self.suffix.as_bytes())?;
        let number = str::from_utf8(digits).ok()?.parse().ok()?;
        (number > 0 && self.name(number) == name).then_some(number)
    }

    /// The numbers of the files that exist, from the lowest.
    pub fn existing(&self) -> io::Result<Vec<u64>> {
        let mut numbers = Vec::new();
        for entry in self.folder.read_dir()? {
            numbers.extend(self.number_in(&entry?.file_name()));
        }
        numbers.sort_unstable();
        Ok(numbers)
    }
}
