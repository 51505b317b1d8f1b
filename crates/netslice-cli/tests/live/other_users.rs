//! What other local users can and cannot reach.

use crate::site::{Site, faultless};
use crate::support::*;
use netslice_lab::{Line, Namespace, Process, wait_until};
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::process::Command;

const NOBODY: u32 = 65_534;
const SOMEBODY: u32 = 1234;

/// A network namespace, which has its own abstract sockets, with a program that every user can run.
struct Machine {
    site: Site,
    inside: Namespace,
}

/// Copies in another process, since a child of ours could inherit the file while it is open.
fn install(to: &str) -> io::Result<()> {
    Process::spawn(Command::new("install").args(["-D", NETSLICE, to]))?.wait()?.success().map(drop)
}

impl Machine {
    fn new(inside: &Namespace) -> io::Result<Self> {
        let site = Site::new();
        install(&site.path("netslice"))?;
        Ok(Machine { site, inside: inside.clone() })
    }

    fn start(&self, user: u32, arguments: &str) -> io::Result<Process> {
        self.start_in_groups(user, "--clear-groups", arguments)
    }

    fn start_in_groups(&self, user: u32, groups: &str, arguments: &str) -> io::Result<Process> {
        let identity = format!("--reuid={user} --regid={user} {groups} --pdeathsig=KILL");
        let line = format!("{identity} $netslice {arguments} --json --quiet --duration 120s");
        self.site.spawn(self.inside.command("setpriv"), &line)?.ready()
    }

    fn refusal(&self, user: u32, arguments: &str) -> String {
        self.start(user, arguments).expect_err(arguments).to_string()
    }
}

#[test]
fn an_abstract_channel_admits_by_mode_group_and_user() -> Test {
    needs_root!("setpriv");
    let machine = Machine::new(&Namespace::new()?)?;
    let share = |rest: &str| machine.start(0, &format!("share null:,flows=0 {rest}"));
    let _holders = [
        share("@default")?,
        share("@private --mode 600")?,
        share(&format!("@group --mode 660 --group {NOBODY}"))?,
        share(&format!("@listed --user {SOMEBODY}"))?,
        share("@open --mode 666")?,
    ];
    let refused =
        [(NOBODY, "default"), (NOBODY, "private"), (SOMEBODY, "group"), (NOBODY, "listed")];
    for (user, name) in refused {
        let message = machine.refusal(user, &format!("sink channel:@{name}"));
        assert_has(&message, &format!("user {user} is not allowed"));
    }
    for (user, name) in [(0, "private"), (NOBODY, "group"), (SOMEBODY, "listed"), (NOBODY, "open")]
    {
        machine.start(user, &format!("sink channel:@{name}"))?;
    }
    machine.start_in_groups(SOMEBODY, &format!("--groups={NOBODY}"), "sink channel:@group")?;
    Ok(())
}

#[test]
fn an_abstract_memif_is_between_our_user_and_root_unless_another_is_named() -> Test {
    needs_root!("setpriv");
    let machine = Machine::new(&Namespace::new()?)?;
    let _private = machine.start(0, "sink memif:@private")?;
    assert_has(&machine.refusal(NOBODY, "sink memif:@private,role=client"), "not allowed");

    for socket in ["@named", "$named"] {
        let server = machine.start(0, &format!("sink memif:{socket},user={NOBODY}"))?;
        let client = format!("gen memif:{socket},role=client --count 100");
        assert_has(&machine.refusal(SOMEBODY, &client), "not allowed");
        summary(machine.start(NOBODY, &client)?.wait()?)?;
        assert_eq!(faultless(server.stop()?)?, 100);
    }

    // Any user can take an abstract name before the server that it was meant for.
    let _early = machine.start(NOBODY, "sink memif:@taken")?;
    assert_has(&machine.refusal(0, "sink memif:@taken,role=client"), "another user's");
    machine.start(0, &format!("sink memif:@taken,role=client,user={NOBODY}"))?;
    Ok(())
}

#[test]
fn a_later_user_with_the_same_filter_gets_none_of_an_earlier_ones_packets() -> Test {
    needs_root!("setpriv");
    let line = Line::new()?;
    let machine = Machine::new(&line.middle)?;
    let holder = machine.start(0, "share left $s --mode 666")?;
    let earlier = machine.start(SOMEBODY, "sink channel:$s,filter=udp~port~9")?;
    let later = machine.start(NOBODY, "sink channel:$s,filter=udp~port~9")?;
    run(&line.a, "gen eth0 --src 198.18.0.0/24 --dst-port 9 --rate 2kpps --count 400")?;
    machine.site.await_stats(&holder, "the packets", |stats| stats.account.sent == 400)?;
    stop(holder)?;
    assert_eq!(stop(later)?.account.received, 0);
    assert_eq!(faultless(earlier.stop()?)?, 400);
    Ok(())
}

#[test]
fn exec_preloads_no_library_that_another_user_could_have_written() -> Test {
    needs_root!("printenv");
    let site = Site::new();
    install(&site.path("x/netslice"))?;
    let folder = site.path("lib");
    let library = site.path("lib/libnetslice-pcap.so");
    fs::create_dir(&folder)?;
    fs::write(&library, "")?;
    let preloads = || -> io::Result<bool> {
        let command = Command::new(site.path("x/netslice"));
        let ended = site.spawn(command, "exec -- printenv LD_PRELOAD")?.wait()?.success()?;
        Ok(ended.stdout.contains(&library))
    };
    for (path, open_mode) in
        [(&library, 0o666), (&folder, 0o777), (&folder, 0o1777), (&folder, 0o775)]
    {
        assert!(preloads()?);
        chown(path, Some(NOBODY), None)?;
        assert!(!preloads()?, "{path} is another user's");
        chown(path, Some(0), None)?;
        fs::set_permissions(path, Permissions::from_mode(open_mode))?;
        assert!(!preloads()?, "{path} has mode {open_mode:o}");
        fs::set_permissions(path, Permissions::from_mode(0o755))?;
    }
    Ok(())
}

#[test]
fn the_drop_in_ends_although_nobody_reads_its_standard_error() -> Test {
    needs_root!("tcpdump");
    let (_reader, writer) = full_pipe()?;
    // With `-d` tcpdump opens the port, prints its filter to standard output, and closes it.
    let mut command = Namespace::new()?.command(NETSLICE);
    command.args("exec --summary -- tcpdump -Z root -d -i null: udp".split(' '));
    let mut child = command.stdout(std::process::Stdio::null()).stderr(writer).spawn()?;
    let ended = wait_until("tcpdump to end", || !matches!(child.try_wait(), Ok(None)));
    let _ = child.kill();
    assert!(child.wait()?.success());
    Ok(ended?)
}
