//! `[tunnel.ike]`, the file with its key, and the settings of route-based tunnels.

use netslice_apps::gateway::Site;
use std::fs;
use std::os::unix::fs::PermissionsExt;

const KEY: &str = "Tr0ub4dor.and.3";
const TOP: &str = "lan = 'tap:vpn'\nwan = 'null:'\n";
const NETS: &str = "local_nets = '198.18.0.0/24'\nremote_nets = '198.19.0.0/24'";
const OTHER_NETS: &str = "local_nets = '198.18.0.0/24'\nremote_nets = '198.19.1.0/24'";
const INSIDE: &str =
    "inside = '198.18.10.2/30'\ninside_peer = '198.18.10.1'\nprotected_nets = '198.19.0.0/16'";

fn tunnel(lines: &str, ike_lines: &str) -> String {
    format!("[[tunnel]]\n{lines}\n[tunnel.ike]\npsk_file = 'site.psk'\n{ike_lines}\n")
}

/// The error, which is empty if the files are taken.
fn load_with(site: &str, key: &[u8], key_mode: u32) -> String {
    let folder = tempfile::tempdir().unwrap();
    let [site_path, key_path] = ["site.toml", "site.psk"].map(|name| folder.path().join(name));
    fs::write(&site_path, site).unwrap();
    fs::write(&key_path, key).unwrap();
    fs::set_permissions(&key_path, PermissionsExt::from_mode(key_mode)).unwrap();
    Site::load(&site_path).err().map(|error| error.to_string()).unwrap_or_default()
}

/// `cause` is empty for files that are to be taken.
#[track_caller]
fn assert_outcome(error: &str, cause: &str) {
    assert!(error.contains(cause) && error.is_empty() == cause.is_empty(), "{cause}: {error}");
    assert!(!error.contains(KEY), "{error}");
}

#[test]
fn a_key_file_that_is_open_to_others_or_ambiguous_is_refused_without_showing_the_key() {
    let site = format!("{TOP}{}", tunnel(NETS, ""));
    for (key, mode, cause) in [
        (format!("{KEY}\n"), 0o600, ""),
        (KEY.into(), 0o640, "chmod 600"),
        (KEY.into(), 0o604, "chmod 600"),
        (format!("{KEY}\n{KEY}"), 0o600, "more than one line"),
        (format!("'{KEY}'"), 0o600, "in quotes"),
        (format!("\"{KEY}\""), 0o600, "in quotes"),
        (format!("0x{KEY}"), 0o600, "not hexadecimal"),
        (format!("0s{KEY}"), 0o600, "not base64"),
        (format!("{KEY}\0"), 0o600, "not text"),
        ("0x01020304050607".into(), 0o600, "fewer than 8 bytes"),
        (String::new(), 0o600, "fewer than 8 bytes"),
    ] {
        assert_outcome(&load_with(&site, key.as_bytes(), mode), cause);
    }
}

#[test]
fn a_key_in_place_of_its_files_name_is_not_shown() {
    let site = format!("{TOP}{}", tunnel(NETS, "")).replace("site.psk", KEY);
    assert_outcome(&load_with(&site, b"", 0o600), "psk_file");
}

#[test]
fn settings_that_ike_cannot_follow_are_refused() {
    let with = |line: &str| tunnel(&format!("{NETS}\n{line}"), "");
    let two = |ids: [&str; 2], remotes: [&str; 2]| {
        let one = |nets: &str, at: usize| {
            tunnel(&format!("{nets}\n{}", remotes[at]), &format!("remote_id = '{}'", ids[at]))
        };
        one(NETS, 0) + &one(OTHER_NETS, 1)
    };
    let [first, second] = ["remote = '198.18.1.2'", "remote = '198.18.1.3'"];
    for (rest, cause) in [
        (tunnel(NETS, "rekey = '1h'"), "`rekey`"),
        (tunnel(NETS, "local_id = 'CN=near'"), "no identity"),
        (tunnel(NETS, "proposals = ['aes128-sha1-modp2048']"), "no such algorithm"),
        (format!("listen_port = 4501\n{}", with("")), "leave listen_port out"),
        (with("dedup = '16MiB'"), "own handshake"),
        (with("split_tcp = true"), "own handshake"),
        (with("cipher = 'aes128-gcm'"), "`cipher`"),
        (with(&format!("{first}\nencryption = 'none'")), "`ike`"),
        (two(["far", "FAR"], ["", ""]), "the peer and the identities of"),
        (two(["far", "far"], [first, first]), "the peer and the identities of"),
        (two(["far", "other"], ["", ""]), ""),
        (two(["far", "other"], ["", "encapsulation = 'esp'"]), "another encapsulation"),
        (two(["far", "other"], [first, "encapsulation = 'esp'"]), ""),
        (two(["far", "far"], [first, second]), ""),
    ] {
        assert_outcome(&load_with(&format!("{TOP}{rest}"), KEY.as_bytes(), 0o600), cause);
    }
}

#[test]
fn a_route_based_tunnel_that_could_not_work_is_refused() {
    let site = format!("{TOP}{}", tunnel(INSIDE, ""));
    let with_selectors = |local: &str, remote: &str| {
        let nets = format!("local_nets = '{local}'\nremote_nets = '{remote}'\ninside =");
        site.replace("inside =", &nets)
    };
    let second = tunnel(&format!("name = 'two'\n{INSIDE}"), "remote_id = 'two'");
    for (text, cause) in [
        (site.clone(), ""),
        (site.replace("198.19.0.0/16", "0.0.0.0/0"), "blackholes"),
        (site.replace("inside = ", "# "), "`inside` is missing"),
        (site.replace("protected_nets = ", "# "), "`protected_nets` is missing"),
        (site.replace("10.1'", "11.1'"), "no other address"),
        (site.replace("10.1'", "10.2'"), "no other address"),
        (site.replace("198.18.10.2/30", "fe80::2/64"), "link-local"),
        (site.replace("tap:vpn", "null:"), "needs a LAN that is a TAP"),
        (with_selectors("198.18.0.0/24", "0.0.0.0/0"), "leave out the inside addresses"),
        (with_selectors("0.0.0.0/0", "198.19.0.0/16"), "leave out the inside addresses"),
        (with_selectors("198.18.0.0/16", "0.0.0.0/0"), ""),
        (site.clone() + &second, "another tunnel has its inside subnet"),
        (site.clone() + &second.replace(".10.", ".11."), ""),
    ] {
        assert_outcome(&load_with(&text, KEY.as_bytes(), 0o600), cause);
    }
}
