//! Reads the rule files that the settings name.

use crate::ids::{Rules, Settings};
use flate2::bufread::MultiGzDecoder;
use netslice::files::{FileUse, decode_text};
use netslice::{Error, Result};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

const MAX_FILE_MEBIBYTES: u64 = 1024;
/// Even a line that is not a rule takes memory, in the list of skipped rules.
const MAX_LINES: usize = 1 << 21;

/// Reads the files of `settings.rules` and `settings.patterns`, with the variables of `settings.var`.
pub fn load_rules(settings: &Settings) -> Result<Rules> {
    let variables = settings.var.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    let mut rules = Rules::with_variables(variables)?;
    let mut files = Vec::new();
    for path in &settings.rules {
        for path in rule_files(path)? {
            files.extend(read(&path)?);
        }
    }
    for (_, text) in &files {
        rules.declare_variables(text);
    }
    for (name, text) in files {
        rules.add_rules(&name, &text);
    }
    for path in &settings.patterns {
        for (name, text) in read(path)? {
            rules.add_patterns(&name, &text);
        }
    }
    Ok(rules)
}

/// The files that [`load_rules`] reads.
pub fn file_uses(settings: &Settings) -> Vec<FileUse> {
    let rules = settings.rules.iter().flat_map(|path| rule_files(path).unwrap_or_default());
    let all = rules.chain(settings.patterns.iter().cloned());
    all.map(|path| FileUse::read(path.display(), &path)).collect()
}

/// The bytes of a file, unpacked if they are gzip. There may be one more than the limit.
fn read_unpacked(path: &Path) -> io::Result<Vec<u8>> {
    let mut file = BufReader::new(File::open(path)?);
    let is_gzip = file.fill_buf()?.starts_with(&[0x1f, 0x8b]);
    let reader: Box<dyn Read> =
        if is_gzip { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    let mut bytes = Vec::new();
    reader.take((MAX_FILE_MEBIBYTES << 20) + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The names and the texts of an archive's `*.rules` files, sorted by name.
fn archived_rules(path: &Path, archive: &[u8]) -> io::Result<Vec<(String, String)>> {
    let mut files = Vec::new();
    for entry in tar::Archive::new(archive).entries()? {
        let mut entry = entry?;
        let inner = entry.path()?.into_owned();
        // macOS adds a file of attributes, such as `._a.rules`, for each file.
        let is_hidden =
            inner.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"._"));
        if entry.header().entry_type().is_file() && is_named_rules(&inner) && !is_hidden {
            let mut bytes = Vec::new();
            entry.read_to_end(&mut bytes)?;
            let name = format!("{}:{}", path.display(), inner.display());
            files.push((name, decode_text(&bytes).into_owned()));
        }
    }
    files.sort();
    Ok(files)
}

/// The name and the text of a file, or of each rule file in it if it is a tar archive.
fn read(path: &Path) -> Result<Vec<(String, String)>> {
    const TAR_MAGIC_AT: usize = 257;
    let failed = |error| Error::io(path.display(), "read it", &error);
    let bytes = read_unpacked(path).map_err(failed)?;
    if bytes.len() as u64 > MAX_FILE_MEBIBYTES << 20 {
        return Err(Error::new(path.display(), "it is too long")
            .fix(format!("keep it under {MAX_FILE_MEBIBYTES} MiB")));
    }
    let magic = bytes.get(TAR_MAGIC_AT..).unwrap_or_default();
    let files = match magic.starts_with(b"ustar\0") || magic.starts_with(b"ustar  \0") {
        true => archived_rules(path, &bytes).map_err(failed)?,
        false => vec![(path.display().to_string(), decode_text(&bytes).into_owned())],
    };
    if files.is_empty() {
        return Err(Error::new(path.display(), "it has no file named *.rules"));
    }
    let lines = files.iter().flat_map(|(_, text)| text.split(['\r', '\n']));
    if lines.filter(|line| !line.is_empty()).count() > MAX_LINES {
        return Err(Error::new(path.display(), format!("it has over {MAX_LINES} lines")));
    }
    Ok(files)
}

fn is_named_rules(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("rules"))
}

/// Returns `path` itself, or for a folder its `*.rules` files, sorted by name.
fn rule_files(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files = list(path).map_err(|error| Error::io(path.display(), "list it", &error))?;
    let is_packed = |file: &Path| file.extension().is_some_and(|ending| ending == "gz");
    files.retain(|file| {
        let unpacked = file.with_extension("");
        is_named_rules(file) || (is_packed(file) && is_named_rules(&unpacked) && !unpacked.exists())
    });
    if files.is_empty() {
        return Err(Error::new(path.display(), "it has no file named *.rules"));
    }
    files.sort();
    Ok(files)
}

fn list(folder: &Path) -> io::Result<Vec<PathBuf>> {
    folder.read_dir()?.map(|entry| Ok(entry?.path())).collect()
}
