//! The numbered files of an output that is rotated.

use super::folder_of;
use rustix::fs::{XattrFlags, fsetxattr, lgetxattr};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The highest number that identifies a capture by its name alone. A longer number may be a date or
/// a time in someone else's file name.
const MAX_UNMARKED_CAPTURE: u64 = 99_999;
/// The extended attribute that marks a file with a longer number as ours. It holds the number, so
/// renaming the file voids it.
const NUMBER_ATTRIBUTE: &str = "user.netslice.number";

/// Files in one folder whose names differ only in a number.
#[derive(Clone, Debug)]
pub(crate) struct Series {
    pub folder: PathBuf,
    prefix: OsString,
    /// Numbers are padded with zeros to this many digits.
    width: usize,
    suffix: OsString,
    /// Up to this number, the name alone shows that a file belongs to the series.
    max_unmarked: u64,
}

impl Series {
    /// The series of the capture `NAME.EXT`: `NAME_00001.EXT`, `NAME_00002.EXT` and so on.
    pub fn of_capture(path: &Path) -> Self {
        let mut prefix = path.file_stem().unwrap_or_default().to_owned();
        prefix.push("_");
        let mut suffix = OsString::new();
        if let Some(extension) = path.extension() {
            suffix.push(".");
            suffix.push(extension);
        }
        Series {
            folder: folder_of(path).into(),
            prefix,
            width: 5,
            suffix,
            max_unmarked: MAX_UNMARKED_CAPTURE,
        }
    }

    /// The series of the log `NAME`: `NAME.1`, `NAME.2` and so on.
    pub fn of_log(path: &Path) -> Self {
        let mut prefix = path.file_name().unwrap_or_default().to_owned();
        prefix.push(".");
        Series {
            folder: folder_of(path).into(),
            prefix,
            width: 1,
            suffix: OsString::new(),
            max_unmarked: u64::MAX,
        }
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

    /// Whether a file of this name would be taken for one of the series, whoever made it.
    pub fn claims_name(&self, name: &OsStr) -> bool {
        self.number_in(name).is_some_and(|number| number <= self.max_unmarked)
    }

    /// The number in `name`, if that is spelt exactly as one of this series.
    fn number_in(&self, name: &OsStr) -> Option<u64> {
        let rest = name.as_bytes().strip_prefix(self.prefix.as_bytes())?;
        let digits = rest.strip_suffix(self.suffix.as_bytes())?;
        let number = str::from_utf8(digits).ok()?.parse().ok()?;
        (number > 0 && self.name(number) == name).then_some(number)
    }

    /// Marks a new file as one of the series, if its name does not show that.
    pub fn mark(&self, file: &File, number: u64) {
        if number > self.max_unmarked {
            // On a file system without attributes, a later run just leaves the file alone.
            let value = number.to_string();
            let _ = fsetxattr(file, NUMBER_ATTRIBUTE, value.as_bytes(), XattrFlags::empty());
        }
    }

    fn is_marked(&self, number: u64) -> bool {
        let mut value = [0; 20];
        lgetxattr(self.path(number), NUMBER_ATTRIBUTE, &mut value[..])
            .is_ok_and(|len| value[..len] == *number.to_string().as_bytes())
    }

    /// The numbers of the regular files in the series, in ascending order. A long number counts
    /// only if its file is [marked](Self::mark), or if it continues the shorter numbers without a
    /// gap.
    pub fn existing(&self) -> io::Result<Vec<u64>> {
        let mut numbers = Vec::new();
        for entry in self.folder.read_dir()? {
            let entry = entry?;
            if entry.file_type().is_ok_and(|kind| kind.is_file()) {
                numbers.extend(self.number_in(&entry.file_name()));
            }
        }
        numbers.sort_unstable();
        let mut last_unmarked = 0;
        numbers.retain(|&number| {
            if number > self.max_unmarked && self.is_marked(number) {
                return true;
            }
            let belongs = number <= self.max_unmarked || number - 1 == last_unmarked;
            if belongs {
                last_unmarked = number;
            }
            belongs
        });
        Ok(numbers)
    }
}
