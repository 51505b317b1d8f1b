//! One `clap::Args` declaration read from a section of a graph file.

use netslice::graph::{Registry, defaults};
use netslice::{Batch, Context, Stage, units};
use std::cell::RefCell;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Format {
    Json,
    Text,
}

#[derive(Debug, PartialEq, clap::Args)]
struct Declared {
    #[arg(long, default_value = "3s", value_parser = units::seconds)]
    idle_timeout: Duration,
    #[arg(long = "vlan")]
    vlans: Vec<i16>,
    #[arg(long)]
    verbose: bool,
    #[arg(long)]
    log: Option<PathBuf>,
    #[arg(long, conflicts_with = "log")]
    syslog: bool,
    #[arg(long, requires = "log")]
    format: Option<Format>,
}

#[derive(Debug, clap::Args)]
struct Required {
    #[arg(long)]
    listen_port: u16,
}

struct Idle;

impl Stage for Idle {
    fn process(&mut self, _: &mut Batch, _: &mut Context) {}
}

/// Reads a section whose `keys` start on line 5.
fn read<A: clap::Args + 'static>(keys: &str) -> Result<A, String> {
    let parsed = Rc::new(RefCell::new(None));
    let slot = Rc::clone(&parsed);
    let registry = Registry::new().stage("idle", move |settings| {
        slot.replace(Some(settings.parse::<A>()?));
        Ok(|_| Idle)
    });
    let text = format!("links = ['a -> b']\nports.a = 'null:'\n[stages.b]\ntype = 'idle'\n{keys}");
    match registry.parse("site/graph.toml".as_ref(), &text) {
        Ok(_) => Ok(parsed.take().unwrap()),
        Err(error) => Err(error.to_string()),
    }
}

#[test]
fn an_empty_section_gives_the_declared_defaults() {
    let declared: Declared = read("").unwrap();
    assert_eq!(declared.idle_timeout, Duration::from_secs(3));
    assert_eq!(declared, defaults());
}

#[test]
fn each_kind_of_flag_is_a_key() {
    let keys = "Idle-Timeout = 5\nvlan = [1, -2]\nverbose = true\nsyslog = false\n\
                log = 'out.log'\nformat = 'JSON'";
    let expected = Declared {
        idle_timeout: Duration::from_secs(5),
        vlans: vec![1, -2],
        verbose: true,
        log: Some("site/out.log".into()),
        syslog: false,
        format: Some(Format::Json),
    };
    assert_eq!(read(keys), Ok(expected));
}

#[test]
fn an_error_points_at_the_line_of_its_key() {
    for (keys, message, line) in [
        ("idle_timeout = 'soon'\nverbose = true", "idle_timeout: `soon`", 5),
        ("verbose = true\nidle_timeout = [1, 2]", "it is a list", 6),
        ("vlan = [1, 'x']\nverbose = true", "vlan: invalid digit", 5),
        ("log = 'a'\nformat = 'xml'", "it cannot be `xml`; use json or text", 6),
        ("format = 'text'\nverbose = true", "format: it needs `log`", 5),
        ("log = 'a'\nsyslog = true", "log: it cannot be combined with `syslog`", 5),
        ("verbos = true", "unknown key `verbos`; it takes type, idle_timeout, vlan", 5),
    ] {
        let error = read::<Declared>(keys).unwrap_err();
        assert!(error.contains(message), "{error}");
        assert!(error.contains(&format!("graph.toml:{line}:")), "{error}");
    }
}

#[test]
fn a_required_flag_is_a_required_key() {
    assert_eq!(read::<Required>("listen_port = 53").unwrap().listen_port, 53);
    let error = read::<Required>("").unwrap_err();
    assert!(error.contains("b: it has no `listen_port`"), "{error}");
}
