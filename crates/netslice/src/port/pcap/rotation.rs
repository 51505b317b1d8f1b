//! Numbering the files of a rotating capture, and deleting the old ones.

use crate::files::Series;
use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::num::NonZero;

pub struct Rotation {
    series: Series,
    keep: Option<NonZero<u64>>,
    /// The numbers of the files that exist, from the lowest, with those of earlier runs.
    numbers: VecDeque<u64>,
}

impl Rotation {
    pub fn resume(series: Series, keep: Option<NonZero<u64>>) -> io::Result<Self> {
        let numbers = VecDeque::from(series.existing()?);
        // Two runs on one series would delete each other's files.
        let last = numbers.back().map(|&number| series.path(number));
        if let Some(Ok(file)) = last.filter(|path| path.is_file()).map(File::open) {
            crate::files::lock(&file)?;
        }
        Ok(Rotation { numbers, series, keep })
    }

    /// Creates the file after the last one. It never replaces a file.
    pub fn create_next(&mut self) -> io::Result<File> {
        let mut number = self.numbers.back().copied().unwrap_or(0);
        let file = loop {
            number = number.checked_add(1).ok_or_else(|| io::Error::other("no number is left"))?;
            match crate::files::create_new_capture(&self.series.path(number)) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                created => break created?,
            }
        };
        self.series.mark(&file, number);
        self.numbers.push_back(number);
        self.delete_old();
        Ok(file)
    }

    fn delete_old(&mut self) {
        let remembered = self.keep.map_or(1, NonZero::get);
        while self.numbers.len() as u64 > remembered {
            let Some(oldest) = self.numbers.pop_front() else { return };
            if self.keep.is_none() {
                continue;
            }
            let path = self.series.path(oldest);
            match std::fs::remove_file(&path) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    log::warn!("{}", crate::Error::io(path.display(), "delete it", &error));
                }
                _ => {}
            }
        }
    }
}
