//! An appliance imports `crate::common`, and never a sibling. This is checked in the source text.

use std::fs;
use std::path::{Path, PathBuf};

fn rust_files(folder: &Path, found: &mut Vec<PathBuf>) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            rust_files(&path, found);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            found.push(path);
        }
    }
}

fn first_word(path: &str) -> String {
    let path = path.trim_start();
    let end = path.find(|it: char| !it.is_alphanumeric() && !"_*".contains(it));
    path[..end.unwrap_or(path.len())].into()
}

/// The first segment of a path, or of each path in a group such as `{a::b, c::{d, e}}`.
fn first_segments(path: &str) -> Vec<String> {
    let Some(group) = path.strip_prefix('{') else { return vec![first_word(path)] };
    let mut segments = vec![first_word(group)];
    let mut depth = 0;
    for (at, letter) in group.char_indices() {
        match letter {
            '{' => depth += 1,
            '}' if depth == 0 => break,
            '}' => depth -= 1,
            ',' if depth == 0 => segments.push(first_word(&group[at + 1..])),
            _ => {}
        }
    }
    segments.retain(|segment| !segment.is_empty());
    segments
}

/// The names that `source` takes from the crate's root. Its module is `depth` levels below that.
fn imports_from_root(source: &str, depth: usize) -> Vec<String> {
    let lines = source.lines().filter(|line| !line.trim_start().starts_with("//"));
    let code = lines.collect::<Vec<_>>().join("\n");
    // An inline test module is one level deeper than its file.
    let (product, tests) = code.split_once("mod tests {").unwrap_or((&code, ""));
    let mut names = Vec::new();
    for (code, depth) in [(product, depth), (tests, depth + 1)] {
        for root in ["crate::".into(), "super::".repeat(depth)] {
            for (at, _) in code.match_indices(&root) {
                names.extend(first_segments(&code[at + root.len()..]));
            }
        }
    }
    names
}

#[test]
fn no_appliance_imports_a_sibling_and_common_imports_no_appliance() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut files = Vec::new();
    rust_files(&src, &mut files);
    assert!(files.len() > 100);
    let mut offences = Vec::new();
    for file in &files {
        let relative = file.strip_prefix(&src).unwrap();
        // These list the appliances, and their results.
        if ["lib.rs", "reports.rs"].iter().any(|name| relative == Path::new(name)) {
            continue;
        }
        let module = relative.with_extension("");
        let own = module.iter().next().unwrap();
        let depth = module.iter().filter(|segment| *segment != "mod").count();
        for name in imports_from_root(&fs::read_to_string(file).unwrap(), depth) {
            if name != "common" && own != name.as_str() {
                offences.push(format!("{} uses crate::{name}", relative.display()));
            }
        }
    }
    assert!(offences.is_empty(), "move what is shared to common/:\n{}", offences.join("\n"));
}

#[test]
fn the_check_sees_each_form_of_import() {
    for (source, expected) in [
        ("use crate::sink::Sink;", &["sink"][..]),
        ("let sink = crate::sink::Sink::new();", &["sink"]),
        ("use crate::{\n    common::{a, b},\n    sink,\n};", &["common", "sink"]),
        ("use crate::*;", &["*"]),
        ("use super::super::sink::Sink;", &["sink"]),
        ("use super::settings::Settings;", &[]),
        ("mod tests { use super::super::own; }", &[]),
        ("/// See [`Sink`](crate::sink::Sink).", &[]),
    ] {
        assert_eq!(imports_from_root(source, 2), expected, "{source}");
    }
}
