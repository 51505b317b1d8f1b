//! Each module of the crate imports only those that `lib.rs` declares before it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// The layers in their order, and the layer behind each name that the crate's root has.
struct Layers {
    order: Vec<String>,
    homes: BTreeMap<String, String>,
}

impl Layers {
    fn of(lib: &str) -> Self {
        let mut layers = Layers { order: Vec::new(), homes: BTreeMap::new() };
        for statement in without_comments(lib).split(';') {
            if let Some((_, name)) = statement.split_once("mod ") {
                layers.order.push(name.into());
                layers.homes.insert(name.into(), name.into());
            } else if let Some((_, path)) = statement.split_once("use ") {
                let (layer, _) = path.split_once("::").unwrap_or(("", ""));
                let (_, names) = path.rsplit_once("::").unwrap_or(("", ""));
                for name in names.split(['{', ',', '}']).map(str::trim) {
                    layers.homes.insert(name.into(), layer.into());
                }
            }
        }
        layers
    }

    fn rank(&self, layer: &str) -> Option<usize> {
        self.order.iter().position(|known| known == layer)
    }

    /// What is wrong with the imports of a file. `path` is relative to `src/`.
    fn violations(&self, path: &Path, source: &str) -> Vec<String> {
        let module = path.with_extension("");
        let own = module.iter().next().unwrap().to_str().unwrap();
        let code = without_comments(source);
        let mut found = Vec::new();
        for name in names_from_root(&code) {
            match self.homes.get(name) {
                Some(layer) if self.rank(layer) > self.rank(own) => {
                    found.push(format!("{} imports {name} from {layer}", path.display()));
                }
                None if name != "wire" => {
                    found.push(format!("{}: no layer has {name}", path.display()))
                }
                _ => {}
            }
        }
        // `super` must not be a way around the check. In a test module it has one more level to climb.
        let depth = module.iter().filter(|part| *part != "mod").count();
        let (product, tests) = code.split_once("mod tests {").unwrap_or((&code, ""));
        if product.contains(&"super::".repeat(depth))
            || tests.contains(&"super::".repeat(depth + 1))
        {
            found.push(format!("{} reaches the root through super", path.display()));
        }
        found
    }
}

fn without_comments(source: &str) -> String {
    source
        .lines()
        .filter(|line| !line.trim_start().starts_with("//"))
        .collect::<Vec<_>>()
        .join("\n")
}

/// The first segment of each path that starts with `crate::`, also within braces.
fn names_from_root(code: &str) -> Vec<&str> {
    fn first_word(text: &str) -> &str {
        let text = text.trim_start();
        let end = text.find(|letter: char| !letter.is_alphanumeric() && !"_*".contains(letter));
        &text[..end.unwrap_or(text.len())]
    }

    let mut names = Vec::new();
    for path in code.split("crate::").skip(1) {
        names.push(first_word(path));
        let mut depth = 0;
        for (at, letter) in path.char_indices() {
            depth += i32::from(letter == '{') - i32::from(letter == '}');
            if depth == 0 {
                break;
            }
            if depth == 1 && "{,".contains(letter) {
                names.push(first_word(&path[at + 1..]));
            }
        }
    }
    names.retain(|name| !name.is_empty());
    names
}

fn rust_files(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in std::fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(rust_files(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    files
}

const LIB: &str = include_str!("../src/lib.rs");

#[test]
fn each_layer_imports_only_those_before_it() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let layers = Layers::of(LIB);
    let files = rust_files(&src);
    assert!(files.len() > 100 && layers.order.len() > 10);
    let mut violations = Vec::new();
    for file in files.iter().filter(|file| !file.ends_with("lib.rs")) {
        let source = std::fs::read_to_string(file).unwrap();
        violations.extend(layers.violations(file.strip_prefix(&src).unwrap(), &source));
    }
    assert_eq!(violations, [""; 0]);
}

#[test]
fn an_import_from_a_later_layer_is_found_however_it_is_written() {
    let layers = Layers::of(LIB);
    let count = |source| layers.violations("port/tap.rs".as_ref(), source).len();
    assert_eq!(count("use crate::{Error, frame::{Pool, PoolSize}}; use super::Queue;"), 0);
    for source in [
        "use crate::slice::Plan;",
        "use crate::{Error,\n Needs};",
        "use crate::{frame::{Frame, Pool}, engine::Engine};",
        "fn plan() -> crate::Slice {}",
        "use crate::*;",
        "use super::super::Needs;",
    ] {
        assert_eq!(count(source), 1, "{source}");
    }
}
