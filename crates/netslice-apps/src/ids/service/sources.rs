//! Reads the rule files that the settings name.

use crate::ids::{Rules, Settings};
use netslice::files::{FileUse, read_text};
use netslice::{Error, Result};
use std::io;
use std::path::{Path, PathBuf};

const MAX_FILE_MEBIBYTES: u64 = 1024;
/// Even a line that is not a rule takes memory, in the list of skipped rules.
const MAX_LINES: usize = 1 << 21;

/// Reads the files of `settings.rules` and `settings.patterns`, with the variables of `settings.var`.
pub fn load_rules(settings: &Settings) -> Result<Rules> {
    let variables = settings.var.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    let mut rules = Rules::with_variables(variables)?;
    let mut paths = Vec::new();
    for path in &settings.rules {
        paths.extend(rule_files(path)?);
    }
    let texts = paths.iter().map(|path| read(path)).collect::<Result<Vec<_>>>()?;
    for text in &texts {
        rules.declare_variables(text);
    }
    for (path, text) in paths.iter().zip(texts) {
        rules.add_rules(&path.display().to_string(), &text);
    }
    for path in &settings.patterns {
        rules.add_patterns(&path.display().to_string(), &read(path)?);
    }
    Ok(rules)
}

/// The files that [`load_rules`] reads.
pub fn file_uses(settings: &Settings) -> Vec<FileUse> {
    let rules = settings.rules.iter().flat_map(|path| rule_files(path).unwrap_or_default());
    let all = rules.chain(settings.patterns.iter().cloned());
    all.map(|path| FileUse::read(path.display(), &path)).collect()
}

fn read(path: &Path) -> Result<String> {
    let text = read_text(path, MAX_FILE_MEBIBYTES)?;
    if text.split(['\r', '\n']).filter(|line| !line.is_empty()).count() > MAX_LINES {
        return Err(Error::new(path.display(), format!("it has over {MAX_LINES} lines")));
    }
    Ok(text)
}

/// Returns `path` itself, or for a folder its `*.rules` files, sorted by name.
fn rule_files(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files = list(path).map_err(|error| Error::io(path.display(), "list it", &error))?;
    files
        .retain(|file| file.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("rules")));
    if files.is_empty() {
        return Err(Error::new(path.display(), "it has no file named *.rules"));
    }
    files.sort();
    Ok(files)
}

fn list(folder: &Path) -> io::Result<Vec<PathBuf>> {
    folder.read_dir()?.map(|entry| Ok(entry?.path())).collect()
}
