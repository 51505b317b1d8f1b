//! strongSwan as the gateway of a site, with its ESP in user space.

use crate::tunnels::Lab;
use netslice_lab::{Process, wait_until};
use std::{fs, io};

pub const PSK: &str = "only.for.a.test";

pub struct StrongSwan<'lab> {
    lab: &'lab Lab,
    pub daemon: Process,
}

/// What a test may change in the connection, which is called `it`, as is its first child.
#[derive(Clone, Default)]
pub struct Connection {
    pub proposals: String,
    /// The lines of each child, which must have its selectors.
    pub children: Vec<String>,
    pub local_id: String,
    pub remote_id: String,
    pub remote: String,
}

impl Connection {
    /// The connection of the second site to the first one's address in `family`.
    pub fn of(lab: &Lab, family: usize, proposals: &str, esp_proposals: &str) -> Self {
        let [remote_nets, local_nets] = netslice_lab::Sites::NETS.map(|nets| nets.join(","));
        Connection {
            proposals: proposals.into(),
            children: vec![format!(
                "local_ts = {local_nets}\nremote_ts = {remote_nets}\nesp_proposals = {esp_proposals}"
            )],
            local_id: lab.sites.ends[1][family].to_string(),
            remote_id: lab.sites.ends[0][family].to_string(),
            remote: lab.sites.ends[0][family].to_string(),
        }
    }

    fn text(&self) -> String {
        let Connection { proposals, children, local_id, remote_id, remote } = self;
        let names =
            std::iter::once("it".to_owned()).chain((1..).map(|number| format!("more{number}")));
        let children: String =
            names.zip(children).map(|(name, lines)| format!("{name} {{\n{lines}\n}}\n")).collect();
        format!(
            "connections {{\nit {{\nversion = 2\nmobike = no\nremote_addrs = {remote}\nproposals = {proposals}
             local {{\nauth = psk\nid = {local_id}\n}}\nremote {{\nauth = psk\nid = {remote_id}\n}}
             children {{\n{children}}}\n}}\n}}\nsecrets {{\nike {{\nsecret = {PSK}\n}}\n}}\n"
        )
    }
}

impl<'lab> StrongSwan<'lab> {
    /// Starts it at the second site. `settings` go into `charon { }`.
    pub fn start(lab: &'lab Lab, connection: &Connection, settings: &str) -> io::Result<Self> {
        let [socket, log] = ["vici", "charon.log"].map(|name| lab.folder.path(name));
        let _ = fs::remove_file(&socket);
        let plugins =
            "random nonce openssl hmac kdf kernel-libipsec kernel-netlink socket-default vici";
        let configuration = format!(
            "charon {{\nload = {plugins}\n{settings}\nplugins {{\nvici {{\nsocket = unix://{socket}\n}}\n}}
             filelog {{\nlog {{\npath = {log}\nflush_line = yes\nike = 4\n}}\n}}\n}}
             swanctl {{\nload = random\nsocket = unix://{socket}\n}}\n"
        );
        fs::write(lab.folder.path("strongswan.conf"), configuration)?;
        fs::write(lab.folder.path("swanctl.conf"), connection.text())?;
        let gateway = &lab.sites.gateways[1];
        gateway.sysctl("ipv4/ip_forward", "1")?;
        gateway.sysctl("ipv6/conf/all/forwarding", "1")?;
        // The daemon gets a `/run` of its own, for its PID file.
        let mut command = gateway.command("unshare");
        command.args(["--mount", "sh", "-c", "mount -t tmpfs none /run && exec charon"]);
        let daemon =
            Process::spawn(command.env("STRONGSWAN_CONF", lab.folder.path("strongswan.conf")))?;
        let strongswan = StrongSwan { lab, daemon };
        wait_until("strongSwan", || strongswan.control("--stats").is_ok())?;
        strongswan.control("--load-all --file $swanctl.conf")?;
        Ok(strongswan)
    }

    pub fn control(&self, arguments: &str) -> io::Result<String> {
        let mut command = self.lab.sites.gateways[1].command("swanctl");
        command.env("STRONGSWAN_CONF", self.lab.folder.path("strongswan.conf"));
        Ok(self.lab.folder.spawn(command, arguments)?.wait()?.success()?.stdout)
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.lab.folder.path("charon.log")).unwrap_or_default()
    }

    /// Waits until it has exactly one IKE SA and one child, whose lines have `ike` and `child`.
    pub fn await_sas(&self, ike: &str, child: &str) -> io::Result<()> {
        let list = || self.control("--list-sas").unwrap_or_default();
        let has_them = || {
            let list = list();
            list.matches("IKEv2").count() == 1
                && list.matches("INSTALLED").count() == 1
                && list.contains(ike)
                && list.lines().any(|line| line.contains("INSTALLED") && line.contains(child))
        };
        wait_until("strongSwan's SAs", has_them)
            .map_err(|error| io::Error::other(format!("{error}: {}", list())))
    }

    /// The first key with this name in its log, in hexadecimal.
    pub fn logged_key(&self, name: &str) -> String {
        let log = self.log();
        let lines =
            log.lines().skip_while(|line| !line.contains(&format!("{name} secret"))).skip(1);
        let rows = lines
            .take_while(|line| !line.contains("=>"))
            .map_while(|line| line.split_once(": ")?.1.get(..47));
        rows.collect::<String>().replace(' ', "")
    }
}

impl Drop for StrongSwan<'_> {
    fn drop(&mut self) {
        let log = self.log();
        let events: Vec<_> =
            log.lines().filter(|line| !line.contains("   ") && !line.contains("=>")).collect();
        // The test harness shows this only if the test fails.
        println!("{}", events[events.len().saturating_sub(25)..].join("\n"));
    }
}
