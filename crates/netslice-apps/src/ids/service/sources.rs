//! Where the rules come from.

use netslice::files::FileUse;
use netslice::{Error, Result, graph};
use netslice_apps::ids::Rules;
use std::io::Read;
use std::path::{Path, PathBuf};

const LARGEST_FILE: u64 = 1 << 30;
/// Even one that is no rule takes memory, for the report.
const MOST_LINES: usize = 1 << 21;

#[derive(clap::Args)]
pub struct Sources {
    /// A file of Snort or Suricata rules, or a folder of *.rules; SIGHUP reads them again
    #[arg(long, value_name = "FILE", required_unless_present = "patterns")]
    rules: Vec<PathBuf>,

    /// A file with one signature in each line, such as GET|20|/secret
    #[arg(long, value_name = "FILE")]
    patterns: Vec<PathBuf>,

    /// Set a variable, as in HOME_NET=[10.0.0.0/8,192.168.0.0/16]
    #[arg(long, value_name = "NAME=VALUE", value_parser = assignment)]
    var: Vec<(String, String)>,
}

fn assignment(text: &str) -> Result<(String, String)> {
    let parts = text.split_once('=').map(|(name, value)| (name.into(), value.into()));
    parts.ok_or_else(|| {
        Error::new(format!("`{text}`"), "it has no `=`").fix("write it like HOME_NET=10.0.0.0/8")
    })
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read =
        std::fs::File::open(path).and_then(|file| file.take(LARGEST_FILE).read_to_end(&mut bytes));
    match (read.map_err(|error| Error::io(path.display(), "read it", &error))?, &bytes[..]) {
        (len, _) if len as u64 == LARGEST_FILE => {
            Err(Error::new(path.display(), "it is too large"))
        }
        (_, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) => {
            Err(Error::new(path.display(), "it is UTF-16").fix("save it as UTF-8"))
        }
        _ if bytes.split(|byte| b"\r\n".contains(byte)).filter(|it| !it.is_empty()).count()
            > MOST_LINES =>
        {
            Err(Error::new(path.display(), format!("it has over {MOST_LINES} lines")))
        }
        _ => Ok(bytes),
    }
}

/// The file itself, or those of a folder in the order of their names.
fn files(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let entries =
        path.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> =
        entries.map_err(|error| Error::io(path.display(), "list it", &error))?;
    files
        .retain(|file| file.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("rules")));
    files.sort();
    if files.is_empty() {
        Err(Error::new(path.display(), "it has no file named *.rules"))
    } else {
        Ok(files)
    }
}

impl Sources {
    pub fn read(keys: &mut graph::Settings) -> Result<Self> {
        let var = keys
            .list::<String>("var")?
            .iter()
            .map(|text| assignment(text))
            .collect::<Result<_>>()?;
        Ok(Sources { var, patterns: keys.paths("patterns")?, rules: keys.paths("rules")? })
    }

    pub fn files(&self) -> Vec<FileUse> {
        let rules = self.rules.iter().flat_map(|path| files(path).unwrap_or_default());
        let all = rules.chain(self.patterns.iter().cloned());
        all.map(|path| FileUse::read(path.display(), &path)).collect()
    }

    pub fn load(&self) -> Result<Rules> {
        let mut rules =
            Rules::with_variables(self.var.iter().map(|(name, value)| (&**name, &**value)))?;
        let paths = self.rules.iter().map(|path| files(path)).collect::<Result<Vec<_>>>()?.concat();
        let texts = paths.iter().map(|path| read(path)).collect::<Result<Vec<_>>>()?;
        texts.iter().for_each(|text| rules.declare_variables(text));
        for (path, text) in paths.iter().zip(texts) {
            rules.add_rules(&path.display().to_string(), &text);
        }
        for path in &self.patterns {
            rules.add_patterns(&path.display().to_string(), &read(path)?);
        }
        Ok(rules)
    }
}
