//! The commands and files in the manual, as they stand there.

use crate::c_library::ROOT;
use crate::ids::site_with_capture;
use crate::site::Site;
use crate::support::*;
use crate::tunnels::write_private;
use netslice_lab::{Namespace, Process, wait_until};
use std::{fs, io};

/// What belongs to the reader's machine, and what stands in for it.
const STAND_INS: [(&str, &str); 5] = [
    ("/run/", "./"),
    ("--group netdev", "--group root"),
    ("--cpus 6", "--cpus 0"),
    ("--duration 10s", "--duration 1s"),
    ("-i edge ", ""),
];
/// These need a terminal, other programs or hours, and have tests of their own.
const LEFT_OUT: [&str; 3] = ["top", "exec", "bench"];

fn is_left_out(command: &str) -> bool {
    let needs_a_router = command.contains("--sink") && command.contains("--via");
    needs_a_router || LEFT_OUT.iter().any(|tool| command.starts_with(tool))
}

fn pages() -> io::Result<Vec<String>> {
    let docs = fs::read_dir(format!("{ROOT}/docs"))?.flatten().map(|entry| entry.path());
    let all = docs.filter(|path| path.is_file()).chain([format!("{ROOT}/README.md").into()]);
    all.map(fs::read_to_string).collect()
}

pub fn blocks<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    page.split("```")
        .skip(1)
        .step_by(2)
        .filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

fn first_file(page: &str) -> io::Result<String> {
    let text = fs::read_to_string(format!("{ROOT}/docs/{page}.md"))?;
    Ok(blocks(&text, "toml").next().unwrap().to_owned())
}

/// Has the files that the manual names, and returns a peer's public key.
fn furnish(site: &Site) -> io::Result<String> {
    let peer = site.run("gateway keygen $peer.key")?.success()?.stdout.trim().to_owned();
    site.run("gateway keygen $site.key")?.success()?;
    for name in ["site.psk", "one.psk", "two.psk"] {
        write_private(&site.path(name), crate::strongswan::PSK)?;
    }
    fs::write(site.path("site.toml"), first_file("gateway")?.replace("BASE64", &peer))?;
    let edge = fs::read_to_string(format!("{ROOT}/docs/edge.md"))?;
    let tunnel = blocks(&edge, "toml").nth(1).unwrap();
    fs::write(site.path("tunnel.toml"), tunnel.replace("BASE64", &peer))?;
    ["dns.toml", "graph.toml"]
        .iter()
        .try_for_each(|name| fs::write(site.path(name), first_file("graphs")?))?;
    fs::create_dir(site.path("rules"))?;
    fs::copy(site.path("a.rules"), site.path("rules/a.rules"))?;
    ["day.pcap", "all.pcapng.gz"]
        .iter()
        .try_for_each(|name| fs::copy(site.path("in.pcap"), site.path(name)).map(drop))
        .map(|()| peer)
}

#[test]
fn every_file_is_accepted() -> Test {
    needs_root!("ip");
    let site = site_with_capture()?;
    let inside = Namespace::new()?;
    let mut count = 0;
    let peer = furnish(&site)?;
    let _far = machine(&inside)?;
    let tunnel = first_file("gateway")?.split("private_key_file").next().unwrap().to_owned();
    for block in pages()?.iter().flat_map(|page| blocks(page, "toml")) {
        let mut text =
            if block.starts_with("[tunnel.") { tunnel.clone() + block } else { block.into() };
        for (n, digits) in [32, 64, 32, 64].into_iter().enumerate() {
            text = text.replacen("HEX", &n.to_string().repeat(digits), 1);
        }
        write_private(&site.path("it.toml"), &text.replace("BASE64", &peer))?;
        let tool = if text.contains("links") { "run" } else { "gateway" };

        site.spawn(inside.command(NETSLICE), &format!("{tool} $it.toml --check"))?
            .wait()?
            .success()
            .map_err(|error| format!("{block}{error}"))?;
        count += 1;
    }
    assert!(count >= 5);
    Ok(())
}

/// Gives it devices, and returns where they lead.
fn machine(inside: &Namespace) -> io::Result<Namespace> {
    let far = Namespace::new()?;
    for (device, subnet) in
        [("eth0", [18, 0]), ("eth1", [19, 0]), ("left", [18, 5]), ("right", [18, 6])]
    {
        inside.veth(device, &far, device, 1)?;
        inside.add_address(device, [198, subnet[0], subnet[1], 1].into(), 24)?;
        far.add_address(device, [198, subnet[0], subnet[1], 254].into(), 24)?;
    }
    inside.output("ip address add 198.18.0.253/24 dev eth1").map(|_| far)
}

#[test]
fn every_command_starts_and_ctl_is_answered() -> Test {
    needs_root!("ip");
    let mut count = 0;
    for page in pages()? {
        let page = page.replace("\\\n", " ");
        let lines =
            blocks(&page, "sh").flat_map(str::lines).map(|line| line.trim_start_matches("sudo "));
        let commands =
            lines.filter_map(|line| line.strip_prefix("netslice ")?.split(['#', '|', '&']).next());
        let commands: Vec<_> = commands.filter(|it| !is_left_out(it)).collect();
        if commands.is_empty() {
            continue;
        }
        let site = site_with_capture()?;
        let inside = Namespace::new()?;
        let _far = machine(&inside)?;
        let _ = furnish(&site)?;
        if page.contains("keygen site.key") {
            fs::remove_file(site.path("site.key"))?;
        }
        let spawn = |command: &str| {
            let command = STAND_INS
                .iter()
                .fold(command.to_owned(), |text, (from, to)| text.replace(from, to));
            let mut shell = inside.command("timeout");
            shell.current_dir(site.path("")).env("NETSLICE_RUN_DIR", site.path(""));
            Process::spawn(shell.args(["60", "sh", "-c", &format!("exec {NETSLICE} {command}")]))
        };
        // For a page that starts with `ctl`.
        let mut running = commands[0]
            .starts_with("ctl")
            .then(|| spawn("bridge eth0 eth1")?.ready())
            .transpose()?;
        for command in commands {
            if !command.starts_with("ctl") {
                running.take().map(Process::stop).transpose()?;
            }
            let mut process = spawn(command)?;
            wait_until(command, || {
                process.has_ended() || process.stderr().lines().any(|line| line == "ready")
            })?;
            if process.has_ended() {
                _ = process.wait()?.success().map_err(|error| format!("{command}: {error}"))?
            } else {
                running = Some(process)
            }
            count += 1;
        }
        running.map(Process::stop).transpose()?;
    }
    assert!(count >= 50);
    Ok(())
}
