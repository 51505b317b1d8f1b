//! Well-known programs give the same results under `netslice exec --port eth0=xdp:eth0` as without it.

use crate::site::Site;
use crate::support::*;
use netslice_lab::{Ended, Line, Process, transfer, wait_until};
use rustix::process::{Pid, Signal, kill_process};
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};

/// Host `a` runs the program, and talks to host `b`.
struct Lab {
    line: Line,
    site: Site,
    is_under_exec: bool,
}

impl Lab {
    fn new(is_under_exec: bool) -> io::Result<Self> {
        let line = Line::new()?;
        line.a.output("ip link set eth0 address 02:00:00:00:00:0a")?;
        line.b.output("ip link set eth0 address 02:00:00:00:00:0b")?;
        line.middle.kernel_bridge("bridge", &["left", "right"])?;
        Ok(Lab { line: line.address_hosts()?, site: Site::new(), is_under_exec })
    }

    fn spawn(&self, words: &str) -> io::Result<Process> {
        let exec = format!("{NETSLICE} exec --port eth0=xdp:eth0 --");
        let mut command = self.line.a.command("env");
        command.current_dir(self.site.path(""));
        self.site
            .spawn(command, &format!("{} {words}", if self.is_under_exec { &exec } else { "" }))
    }

    fn run(&self, words: &str) -> io::Result<String> {
        let ended = self.spawn(words)?.wait()?.success()?;
        Ok(ended.stdout)
    }

    /// Waits until the program's port is open. Under `exec` that must be one with an XDP program.
    fn await_capture(&self) -> io::Result<()> {
        let Lab { line, is_under_exec, .. } = self;
        wait_until("the capture", || {
            let has_xdp = line.a.output("ip link show eth0").is_ok_and(|it| it.contains("xdp"));
            let sockets = line.a.proc_net("packet").unwrap_or_default();
            has_xdp == *is_under_exec && sockets.contains(" 0003 ")
        })
    }

    /// `b` fetches a page from `a`, between fixed ports.
    fn fetch(&self, len: usize) -> io::Result<()> {
        let listener = self.line.a.run(|| TcpListener::bind((Line::A[0], 80)))?;
        self.line.b.sysctl("ipv4/ip_local_port_range", "40000 40000")?;
        let mut client = self.line.b.run(|| TcpStream::connect((Line::A[0], 80)))?;
        let (mut server, _) = listener.accept()?;
        let request =
            b"GET /page HTTP/1.1\r\nHost: a.test\r\nUser-Agent: curl/7.0\r\nAccept: */*\r\n\r\n";
        client.write_all(request)?;
        server.read_exact(&mut request.clone())?;
        transfer::tcp(&server, &client, len).map(drop)
    }
}

/// Returns what `result` gives both with and without the drop-in.
fn same(result: impl Fn(&Lab) -> io::Result<String>) -> io::Result<String> {
    let plain = result(&Lab::new(false)?)?;
    assert_eq!(result(&Lab::new(true)?)?, plain);
    Ok(plain)
}

fn lines_with(text: &str, wanted: &[&str]) -> String {
    let lines = text.lines().filter(|line| wanted.iter().any(|it| line.contains(it)));
    lines.collect::<Vec<_>>().join("\n")
}

#[test]
fn ngrep_matches_what_comes_and_goes() -> Test {
    needs_root!("ngrep");
    let text = same(|lab| {
        let ngrep = lab.spawn("ngrep -l -R -d eth0 -n 2 needle udp")?;
        wait_until("ngrep", || ngrep.stdout().contains("needle"))?;
        let here = lab.line.a.run(|| UdpSocket::bind((Line::A[0], 7)))?;
        let there = lab.line.b.run(|| UdpSocket::bind((Line::B[0], 7)))?;
        for (from, to, text) in
            [(&here, &there, "hay"), (&here, &there, "a needle"), (&there, &here, "needles")]
        {
            from.send_to(text.as_bytes(), to.local_addr()?)?;
            to.recv(&mut [0; 99])?;
        }
        Ok(ngrep.wait()?.stdout)
    })?;
    ["eth0 (198.18.0.0/255.255.255.0)", "a needle", "needles"]
        .iter()
        .for_each(|it| assert_has(&text, it));
    Ok(())
}

#[test]
fn tcpflow_writes_both_streams() -> Test {
    needs_root!("tcpflow");
    const LEN: usize = 200_000;
    let request = same(|lab| {
        let tcpflow = lab.spawn("tcpflow -i eth0 -X /dev/null port 80")?.saying("listening")?;
        lab.fetch(LEN)?;
        let read = |name| std::fs::read(lab.site.path(name)).unwrap_or_default();
        wait_until("the page", || {
            read("198.018.000.001.00080-198.018.000.002.40000") == transfer::pattern(LEN)
        })?;
        tcpflow.stop()?;
        Ok(String::from_utf8_lossy(&read("198.018.000.002.40000-198.018.000.001.00080")).into())
    })?;
    assert_has(&request, "GET /page");
    Ok(())
}

#[test]
fn p0f_as_a_daemon_without_privilege_fingerprints_both_ends() -> Test {
    needs_root!("p0f");
    let log = same(|lab| {
        // The daemon keeps standard error open, so its starter cannot be waited for.
        let starter = lab.spawn("p0f -i eth0 -d -u daemon -o p0f.log")?;
        wait_until("p0f to detach", || starter.stdout().contains("you're on your own"))?;
        let started = starter.stdout();
        let process = started.split("PID ").nth(1).and_then(|rest| rest.split(' ').next()).unwrap();
        let read = || std::fs::read_to_string(lab.site.path("p0f.log")).unwrap_or_default();
        let logged = lab
            .fetch(10)
            .and_then(|()| wait_until("p0f's log", || read().contains("http request")));
        kill_process(Pid::from_raw(process.parse().unwrap()).unwrap(), Signal::TERM)?;
        logged?;
        let log = lines_with(&read(), &["mod=syn", "mod=mtu", "mod=http request"]);
        Ok(log.lines().filter_map(|line| line.split_once("] ")).map(|(_, rest)| rest).collect())
    })?;
    ["mod=syn|cli=198.18.0.2/40000", "mod=syn+ack"].iter().for_each(|it| assert_has(&log, it));
    Ok(())
}

#[test]
fn iftop_knows_the_device_and_counts_each_direction() -> Test {
    needs_root!("iftop");
    let text = same(|lab| {
        let iftop = lab.spawn("iftop -t -n -N -s 2 -i eth0 -f udp~port~7")?;
        wait_until("iftop", || (iftop.stdout() + &iftop.stderr()).contains("MAC address"))?;
        lab.await_capture()?;
        for (host, from, to, count) in
            [(&lab.line.a, Line::A[0], Line::B[0], 5), (&lab.line.b, Line::B[0], Line::A[0], 2)]
        {
            let socket = host.run(|| UdpSocket::bind((from, 7)))?;
            (0..count)
                .try_for_each(|_| socket.send_to(&[0; 72], SocketAddr::new(to, 7)).map(drop))?;
        }
        // It looks at its clock only when a packet comes, and ends before it counts that one.
        std::thread::sleep(std::time::Duration::from_secs(3));
        lab.line.b.run(|| UdpSocket::bind((Line::B[0], 7))?.send_to(&[], (Line::A[0], 7)))?;
        let Ended { stdout, stderr, .. } = iftop.wait()?;
        let text = lines_with(&(stderr + &stdout), &["address is", "Cumulative ("]);
        Ok(text.split_whitespace().collect::<Vec<_>>().join(" "))
    })?;
    ["198.18.0.1", "02:00:00:00:00:0a", "500B 200B 700B"]
        .iter()
        .for_each(|it| assert_has(&text, it));
    Ok(())
}

#[test]
fn arp_scan_and_nmap_find_the_neighbour_and_its_open_port() -> Test {
    needs_root!("arp-scan", "nmap");
    let text = same(|lab| {
        let _open = lab.line.b.run(|| TcpListener::bind((Line::B[0], 80)))?;
        let found = lab.run("arp-scan -I eth0 --numeric 198.18.0.2-198.18.0.4")?;
        let scanned = lab.run("nmap -n -e eth0 -sS -p 79,80 198.18.0.2")?;
        Ok(lines_with(&(found + &scanned), &["02:00:00:00:00:0", "/tcp"]))
    })?;
    ["198.18.0.2\t02:00:00:00:00:0b", "79/tcp closed", "80/tcp open"]
        .iter()
        .for_each(|it| assert_has(&text, it));
    Ok(())
}

#[test]
fn scapy_loads_the_drop_in_and_pings_and_sniffs() -> Test {
    needs_root!("/usr/bin/python3");
    const SCRIPT: &str = "from scapy.all import *
import os, sys
ping = Ether(dst='02:00:00:00:00:0b') / IP(dst='198.18.0.2') / ICMP()
print(srp1(ping, iface='eth0', timeout=20, verbose=0).summary())
def started():
    assert ('xdp' in os.popen('ip link show eth0').read()) == (sys.argv[1] == 'true')
    os.system('ping -c 1 198.18.0.2 >/dev/null')
for packet in sniff(iface='eth0', filter='icmp', count=2, timeout=20, started_callback=started):
    print(packet.summary())";
    let text = same(|lab| {
        std::fs::write(lab.site.path("it.py"), SCRIPT)?;
        lab.run(&format!("/usr/bin/python3 it.py {}", lab.is_under_exec))
    })?;
    assert_eq!(
        [text.matches("echo-reply").count(), text.matches("echo-request").count()],
        [2, 1],
        "{text}"
    );
    Ok(())
}
