//! The intrusion detector on other people's rules and traffic, for which Suricata's alerts are on record.

use crate::ids::events;
use crate::site::Site;
use crate::support::*;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

/// The cases that `docs/ids-rules.md` lists, with the reasons.
const DIFFERENCES: [&str; 3] =
    ["datasets-state-isnotset", "detect-flowbits", "uricontent--detect-uricontent-06"];

fn folder() -> Option<PathBuf> {
    let corpus = std::env::var_os("NETSLICE_CORPUS").map(PathBuf::from);
    let folder = corpus.map(|corpus| corpus.join("../ids")).filter(|folder| folder.exists());
    if folder.is_none() {
        skip("the rule sets, in ids/ beside NETSLICE_CORPUS");
    }
    folder
}

/// The number of alerts for each `sid`, and what the detector has printed.
fn alerts(rules: &Path, capture: &Path, flags: &str) -> io::Result<(Value, String)> {
    let site = Site::new();
    let (rules, capture) = (rules.display(), capture.display());
    let line = format!("ids --rules {rules} pcap:{capture} --alerts $eve --no-port-scans{flags}");
    let ended = site.run(&line)?;
    let mut counts = BTreeMap::<String, u32>::new();
    for event in events(&site.path("eve")) {
        *counts.entry(event["alert"]["signature_id"].to_string()).or_default() += 1;
    }
    Ok((json!(counts), ended.stderr))
}

#[test]
fn the_cases_give_suricatas_alerts_but_for_those_in_the_manual() -> Test {
    let Some(folder) = folder() else { return Ok(()) };
    let mut different = Vec::new();
    for folder in ["small", "suite"].map(|name| folder.join(name)) {
        let cases: BTreeMap<String, Value> =
            serde_json::from_slice(&fs::read(folder.join("expected.json"))?)?;
        for (name, case) in cases {
            let variables = case["vars"].as_object().into_iter().flatten();
            let flags: String = variables
                .map(|(name, value)| format!(" --var {name}={}", value.as_str().unwrap()))
                .collect();
            let file = |extension| folder.join(format!("{name}.{extension}"));
            if alerts(&file("rules"), &file("pcap"), &flags)?.0 != case["alerts"] {
                different.push(name);
            }
        }
    }
    assert_eq!(different, DIFFERENCES);
    Ok(())
}

#[test]
fn emerging_threats_loads_and_gives_suricatas_alerts() -> Test {
    let Some(folder) = folder() else { return Ok(()) };
    let rules = folder.join("emerging-all.rules.gz");
    let (counts, printed) = alerts(&rules, &folder.join("ordinary.pcap.gz"), "")?;
    assert!(printed.contains("31984 loaded, 12 skipped"), "{printed}");
    assert_eq!(counts, json!({"2013028": 2, "2017886": 1, "2029532": 1, "2044318": 1}));
    Ok(())
}
