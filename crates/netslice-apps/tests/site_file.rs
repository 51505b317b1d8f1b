//! Reading site files and graph files, which share one TOML reader.

use netslice::graph::Registry;
use netslice::{Batch, Context, Stage};
use netslice_apps::gateway::Site;
use std::io::Write;

const KEY: &str = "5f1c9a7e3b2d4c6f8e0a1b3d5c7e9f21";

fn site() -> String {
    let [first, second] = ["a7", "b8"].map(|digits| digits.repeat(32));
    format!(
        "lan = 'null:'\nwan = 'null:'\n[[tunnel]]\nname = 'office'\n\
         local_nets = '198.18.0.0/24'\nremote_nets = ['198.19.0.0/24']\n\
         [tunnel.manual]\nstate_file = 'state'\n\
         out = {{ spi = 0x1001, key = '{KEY}', auth_key = '{first}' }}\n\
         in = {{ spi = 0x1002, key = '{KEY}', auth_key = '{second}' }}\n"
    )
}

fn load(bytes: impl AsRef<[u8]>) -> Result<(), String> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes.as_ref()).unwrap();
    Site::load(file.path()).map(drop).map_err(|error| error.to_string())
}

fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

fn latin1(text: &str) -> Vec<u8> {
    text.chars().map(|letter| letter as u8).collect()
}

#[test]
fn a_site_file_is_read_however_it_was_saved() {
    let text = site();
    assert_eq!(load(&text), Ok(()));
    assert_eq!(load(format!("\u{feff}{}", text.replace('\n', "\r\n"))), Ok(()));
    assert_eq!(load(text.replace("local_nets", "Local-Nets")), Ok(()));
    assert_eq!(load(utf16(&format!("\u{feff}{text}"))), Ok(()));
    assert_eq!(load(latin1(&format!("# Büro\n{text}"))), Ok(()));
}

#[test]
fn an_error_in_a_site_file_names_its_cause_and_shows_no_key() {
    let text = site();
    let (head, tail) = KEY.split_at(16);
    for (bytes, cause) in [
        (latin1(&text.replace("office", "Büro")), "line 4 is not UTF-8"),
        (latin1(&text.replace(&format!("'{KEY}'"), &format!("{head}ü{tail}"))), "not UTF-8"),
        (utf16(&text), "not text"),
        (text.replace("'state'", "''").into(), "it is empty"),
        (text.replace(&format!("'{KEY}'"), KEY).into(), ":9"),
        (text.replace("0x1001", &format!("'{KEY}'")).into(), "no SPI"),
        (text.replace("auth_key", KEY).into(), "unknown here"),
        (text.replace("spi = 0x1001", "spi = 1, SPI = 2").into(), "set twice"),
        (text.replace("0x1001", "[0x1001, 0x1003]").into(), "it is a list"),
        (text.replace("spi = 0x1001,", "").into(), "`spi` is missing"),
    ] {
        let message = load(bytes).unwrap_err();
        assert!(message.contains(cause), "{message}");
        assert!(!message.contains(head) && !message.contains(tail), "{message}");
    }
}

struct Idle;

impl Stage for Idle {
    fn process(&mut self, _: &mut Batch, _: &mut Context) {}
}

#[test]
fn a_graph_file_may_write_a_number_in_any_toml_form() {
    let registry = Registry::new().stage("idle", |settings| {
        assert_eq!(settings.get("len")?, Some(1000_u32));
        Ok(|_| Idle)
    });
    for number in ["1000", "+1_000", "0x3e8", "1e3", "1_000.0", "' 1000 '", "[1000]"] {
        let text = format!(
            "\u{feff}links = ['a -> b']\nports.a = 'null:'\n[stages.b]\ntype = 'idle'\nlen = {number}"
        );
        assert_eq!(registry.parse("graph.toml".as_ref(), &text).err(), None, "{number}");
    }
}

#[test]
fn a_harness_refuses_the_service_that_would_install_a_sites_routes() {
    let folder = tempfile::tempdir().unwrap();
    let mut file = tempfile::NamedTempFile::new_in(&folder).unwrap();
    file.write_all(site().as_bytes()).unwrap();
    let text = format!(
        "links = ['lan <-> selectors <-> esp <-> wan']\n\
         services.site = {{ type = 'gateway', site = '{}' }}\n\
         stages = {{ selectors.type = 'selectors', esp.type = 'esp' }}",
        file.path().display()
    );
    let graph = netslice_apps::registry().parse(&folder.path().join("graph.toml"), &text).unwrap();
    let refusal = netslice::Harness::for_graph(graph, &Default::default(), &[]).err().unwrap();
    assert_eq!(refusal.kind(), netslice::ErrorKind::Unsupported);
    assert!(!folder.path().join("state").exists());
}
