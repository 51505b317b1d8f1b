//! Rule sets and policy rules that are made up from a seed.

use super::random::Random;
use super::traffic::{SERVICES, address};
use std::fmt::Write;

const DEVICES: [&str; 4] = ["p0", "p1", "p2", "absent"];
const STATES: [&str; 6] =
    ["new", "established", "related", "invalid", "established,related", "untracked"];
/// The kernel's own packets pass its postrouting chains, and ours do not.
const OWN_PACKETS: &str =
    "iifname != { p0, p1, p2 } accept\nicmpv6 type { nd-redirect, mld2-listener-report } accept";

/// Makes up rules. With `uses_kernel` some of them are ones that only the kernel can evaluate.
pub struct Rules<'a> {
    pub random: &'a mut Random,
    pub uses_kernel: bool,
}

impl Rules<'_> {
    fn host(&mut self, ipv6: bool) -> String {
        address(self.random.below(4), 2 + self.random.below(4), ipv6).to_string()
    }

    fn prefix(&mut self, ipv6: bool) -> String {
        let subnet = self.random.below(4);
        let (host, lens) =
            self.random.pick(&[(0, [24, 64]), (4, [30, 126]), (2, [31, 127]), (3, [32, 128])]);
        format!("{}/{}", address(subnet, host, ipv6), lens[usize::from(ipv6)])
    }

    fn range(&mut self, ipv6: bool) -> String {
        let subnet = self.random.below(3);
        format!("{}-{}", address(subnet, 3, ipv6), address(subnet + self.random.below(2), 4, ipv6))
    }

    fn list(&mut self, mut item: impl FnMut(&mut Self) -> String) -> String {
        let items: std::collections::BTreeSet<_> = (0..3).map(|_| item(self)).collect();
        items.into_iter().collect::<Vec<_>>().join(", ")
    }

    fn port(&mut self) -> String {
        self.random.pick(&SERVICES).to_string()
    }

    /// A verdict in a chain that may lead only to the chains from `next` on.
    fn verdict(&mut self, next: usize) -> String {
        match self.random.below(8) {
            0 | 1 if next < 4 => format!("jump c{}", next + self.random.below(4 - next)),
            2 if next < 4 => format!("goto c{}", next + self.random.below(4 - next)),
            3 => "return".into(),
            4 => "drop".into(),
            _ => "accept".into(),
        }
    }

    fn address_match(&mut self, ipv6: bool, not: &str) -> String {
        let (family, version) = if ipv6 { ("ip6", 6) } else { ("ip", 4) };
        let end = self.random.pick(&["saddr", "daddr"]);
        let value = match self.random.below(9) {
            0 => self.range(ipv6),
            1 => format!("{{ {} }}", self.list(|it| it.host(ipv6))),
            2 => format!("@{}{version}", self.random.pick(&["hosts", "ranges"])),
            3 => {
                return format!(
                    "{family} {end} . th dport {not} @{}{version}",
                    self.random.pick(&["pairs", "spans"])
                );
            }
            4 => {
                return format!(
                    "{family} saddr {} {family} daddr {}",
                    self.host(ipv6),
                    self.host(ipv6)
                );
            }
            5 => {
                return format!(
                    "{family} dscp {not} {}",
                    self.random.pick(&["ef", "cs0", "{ ef, 4 }"])
                );
            }
            6 => {
                return format!(
                    "{} {} 63",
                    if ipv6 { "ip6 hoplimit" } else { "ip ttl" },
                    self.random.pick(&["<", ">", "=="])
                );
            }
            _ => self.prefix(ipv6),
        };
        format!("{family} {end} {not} {value}")
    }

    fn transport_match(&mut self, ipv6: bool, not: &str) -> String {
        let protocol = self.random.pick(&["tcp", "udp"]);
        match self.random.below(10) {
            0 => format!("{protocol} dport {not} {{ {}, 2000-2001 }}", self.list(Self::port)),
            1 => format!("{protocol} sport {} 1024", self.random.pick(&["<", "<=", ">", ">="])),
            2 => format!("{protocol} dport {not} 53-443"),
            3 => format!("{protocol} sport 2000 {protocol} dport {}", self.port()),
            4 => format!(
                "tcp flags {}",
                self.random.pick(&[
                    "syn",
                    "& (syn | ack) == syn",
                    "& (fin | rst) != 0",
                    "ack / syn,ack"
                ])
            ),
            5 => format!(
                "{} type {not} {}",
                if ipv6 { "icmpv6" } else { "icmp" },
                self.random.pick(&["echo-request", "{ echo-reply, time-exceeded }"])
            ),
            6 => format!("meta l4proto {not} {}", self.random.pick(&["tcp", "{ udp, esp }"])),
            7 => self
                .random
                .pick(&[
                    "tcp option maxseg size > 1400",
                    "tcp option sack-perm exists",
                    "tcp window 0",
                ])
                .into(),
            _ => format!("{protocol} dport {not} {}", self.port()),
        }
    }

    fn other_match(&mut self, ipv6: bool, not: &str) -> String {
        let side = self.random.pick(&["iif", "oif"]);
        match self.random.below(12) {
            0 => format!("{side}name {not} {}", self.random.pick(&DEVICES)),
            1 => format!(
                "{side}name {not} {}",
                self.random.pick(&["\"p*\"", "{ p0, p2 }", "@names"])
            ),
            2 => format!("{side} {not} {}", self.random.pick(&DEVICES[..3])),
            3 => format!(
                "meta mark {}",
                self.random.pick(&["1", "!= 0", "& 2 == 2", "> 1", "{ 1, 3 }"])
            ),
            4 => format!("ct mark {not} {}", self.random.below(3)),
            5 => format!(
                "ct {}",
                self.random.pick(&["direction reply", "status seen-reply", "status dnat"])
            ),
            6 => format!("meta length {} 120", self.random.pick(&["<", ">"])),
            7 => if ipv6 { "exthdr frag exists" } else { "ip frag-off & 0x3fff != 0" }.into(),
            8 => {
                format!("fib {}", self.random.pick(&["daddr type unicast", "saddr type != local"]))
            }
            _ => format!("ct state {}", self.random.pick(&STATES)),
        }
    }

    fn nft_rule(&mut self, next: usize, may_reject: bool) -> String {
        let ipv6 = self.random.one_in(3);
        let mut parts = Vec::new();
        for kind in [Self::other_match, Self::address_match, Self::transport_match] {
            let not = if self.random.one_in(5) { "!=" } else { "" };
            if !self.random.one_in(3) {
                parts.push(kind(self, ipv6, not));
            }
        }
        let is_tcp = parts.iter().any(|part| part.starts_with("tcp"));
        parts.push("counter".into());
        parts.push(match self.random.below(14) {
            0 => format!(
                "meta mark set {}",
                self.random.pick(&["1", "2", "ct mark", "meta mark | 2"])
            ),
            1 => format!("ct mark set {}", self.random.pick(&["1", "2", "meta mark"])),
            2 if may_reject && is_tcp => "reject with tcp reset".into(),
            3 if may_reject => {
                self.random.pick(&["reject", "reject with icmpx type admin-prohibited"]).into()
            }
            4 if is_tcp => "tcp flags syn tcp option maxseg size set 1200".into(),
            5 => format!(
                "iifname vmap {{ p0 : {}, p2 : {} }}",
                self.verdict(next),
                self.verdict(next)
            ),
            6 => format!(
                "ct state . meta l4proto vmap {{ new . 6 : {}, invalid . 6 : drop }}",
                self.verdict(next)
            ),
            // The kernel and we each have a bucket, so a limit differs where both see packets.
            7 if !self.uses_kernel => {
                format!("limit rate 1/hour burst 3 packets {}", self.verdict(next))
            }
            8 | 9 if self.uses_kernel => format!("meta cpu != 9999 {}", self.verdict(next)),
            _ => self.verdict(next),
        });
        parts.join(" ")
    }

    fn sets(&mut self) -> String {
        let mut text = String::from("set names { type ifname; elements = { p1, absent } }\n");
        for (ipv6, version) in [(false, 4), (true, 6)] {
            let mut set = |name: &str, more: &str, elements: String| {
                writeln!(text, "set {name}{version} {{ type ipv{version}_addr {more}; elements = {{ {elements} }} }}").unwrap();
            };
            // The unused hosts make these two sets too large to become parts of their rules.
            let unused =
                (0..40).map(|host| format!(", {}", address(7, 2 * host, ipv6))).collect::<String>();
            set("hosts", "", self.list(|it| it.host(ipv6)) + &unused);
            set("ranges", "; flags interval", self.range(ipv6) + &unused);
            let pairs: std::collections::BTreeSet<_> =
                (0..30).map(|_| format!("{} . {}", self.host(ipv6), self.port())).collect();
            set("pairs", ". inet_service", pairs.into_iter().collect::<Vec<_>>().join(", "));
            let spans = format!("{} . 22-80, {} . 443-2000", self.prefix(ipv6), self.range(ipv6));
            set("spans", ". inet_service; flags interval", spans);
        }
        text
    }

    /// A table for `nft -f`.
    pub fn nftables(&mut self) -> String {
        let mut text = format!("table inet t {{\n{}", self.sets());
        for chain in (0..4).rev() {
            let rules: Vec<_> = (0..self.random.pick(&[2, 6, 40]))
                .map(|_| self.nft_rule(chain + 1, false))
                .collect();
            writeln!(text, "chain c{chain} {{\n{}\n}}", rules.join("\n")).unwrap();
        }
        let raw = format!("udp dport {} counter notrack", self.port());
        let by_state = STATES.map(|state| format!("ct state {state} counter")).join("\n");
        let rp_filter = "fib saddr . iif oif missing counter\nfib saddr oif exists counter\nfib daddr oifname p2 counter".to_owned();
        let clamp = "tcp flags syn tcp option maxseg size set rt mtu".to_owned();
        let bases = [
            ("prerouting", -300, raw),
            ("prerouting", -150, rp_filter),
            ("forward", 0, by_state),
            ("forward", 0, clamp),
            ("postrouting", 0, OWN_PACKETS.into()),
        ];
        for (number, (hook, priority, first)) in bases.into_iter().enumerate() {
            let policy = if self.random.one_in(12) { "drop" } else { "accept" };
            writeln!(text, "chain b{number} {{ type filter hook {hook} priority {priority}; policy {policy};\n{first}").unwrap();
            for _ in 0..self.random.pick(&[0, 1, 3, 12]) {
                writeln!(text, "{}", self.nft_rule(0, hook == "forward")).unwrap();
            }
            text += "}\n";
        }
        text + "}\n"
    }

    fn iptables_rule(&mut self, ipv6: bool, table: &str, may_jump: bool) -> String {
        let mut not = || if self.random.one_in(5) { "!" } else { "" };
        let [first, second, third] = [not(), not(), not()];
        let general = match self.random.below(6) {
            0 => format!(
                "{first} {} {}",
                self.random.pick(&["-i", "-o"]),
                self.random.pick(&["p0", "p1", "p+"])
            ),
            1 | 2 => format!("{first} {} {}", self.random.pick(&["-s", "-d"]), self.prefix(ipv6)),
            3 => format!("-m iprange {first} --src-range {}", self.range(ipv6)),
            _ => String::new(),
        };
        let transport = match self.random.below(7) {
            0 => format!("-p tcp {second} --dport {}", self.port()),
            1 => format!("-p udp {second} --sport 53:2000"),
            2 => format!("-p tcp -m multiport {second} --dports 22,80:443,2001"),
            3 => format!("-p tcp {second} --tcp-flags SYN,RST,ACK SYN"),
            4 if ipv6 => {
                format!("-p icmpv6 {second} --icmpv6-type {}", self.random.pick(&["128", "1/4"]))
            }
            4 => format!("-p icmp {second} --icmp-type {}", self.random.pick(&["8", "3/3", "any"])),
            _ => String::new(),
        };
        let extension = match self.random.below(12) {
            0 | 1 => format!(
                "-m conntrack {third} --ctstate {}",
                self.random.pick(&STATES).to_uppercase()
            ),
            2 => format!("-m state {third} --state NEW,INVALID"),
            3 => format!("-m {} {third} --mark 1/3", self.random.pick(&["mark", "connmark"])),
            4 => format!("-m dscp {third} --dscp 46"),
            5 => format!("-m length {third} --length 60:130"),
            6 => if ipv6 { "-m hl --hl-lt 63" } else { "-m ttl --ttl-gt 62" }.into(),
            7 => format!("-m addrtype {third} --dst-type UNICAST -m comment --comment routed"),
            8 => "-m limit --limit 1/hour --limit-burst 4".into(),
            9 => format!("-m policy --dir in --pol {}", self.random.pick(&["none", "ipsec"])),
            _ => String::new(),
        };
        let target = match (table, self.random.below(7)) {
            ("mangle", 0) if transport.starts_with("-p tcp  --tcp-flags") => {
                "TCPMSS --clamp-mss-to-pmtu -m tcp --tcp-option 2"
            }
            ("mangle", 1 | 2) => self.random.pick(&[
                "CONNMARK --save-mark",
                "CONNMARK --restore-mark",
                "CONNMARK --set-mark 1/1",
            ]),
            ("mangle", _) => self.random.pick(&["MARK --set-mark 1", "MARK --set-xmark 2/3"]),
            (_, 0) if transport.starts_with("-p tcp") => "REJECT --reject-with tcp-reset",
            (_, 1) if ipv6 => "REJECT --reject-with adm-prohibited",
            (_, 1) => self.random.pick(&["REJECT", "REJECT --reject-with icmp-host-prohibited"]),
            (_, 2) if may_jump => "own",
            _ => self.random.pick(&["ACCEPT", "ACCEPT", "DROP", "RETURN"]),
        };
        format!("{general} {transport} {extension} -j {target}")
    }

    /// Tables for `iptables-nft-restore`, or for its IPv6 twin.
    pub fn iptables(&mut self, ipv6: bool) -> String {
        let mut text = String::new();
        for (table, chains) in [("mangle", &["FORWARD"][..]), ("filter", &["own", "FORWARD"])] {
            writeln!(text, "*{table}\n:own - [0:0]").unwrap();
            for chain in chains {
                for _ in 0..10 {
                    writeln!(
                        text,
                        "-A {chain} {}",
                        self.iptables_rule(ipv6, table, *chain != "own")
                    )
                    .unwrap();
                }
            }
            text += "COMMIT\n";
        }
        text
    }

    /// Lines for `ip -batch`, with two more tables and rules that lead there.
    pub fn policy_routing(&mut self, ipv6: bool) -> String {
        let mut text = String::new();
        let anywhere = if ipv6 { "::/0" } else { "0.0.0.0/0" };
        for table in [100, 7000] {
            for (metric, prefix) in
                [anywhere.into(), self.prefix(ipv6), self.prefix(ipv6)].iter().enumerate()
            {
                let via = address(self.random.below(3), 2, ipv6);
                let route = match self.random.below(8) {
                    0 => format!(
                        "{} {prefix}",
                        self.random.pick(&["throw", "unreachable", "blackhole"])
                    ),
                    _ => format!("{prefix} via {via}"),
                };
                writeln!(text, "route add {route} metric {} table {table}", metric + 1).unwrap();
            }
        }
        // The kernel routes its own errors and resets by the rules, and we route ours by the main table.
        text += "rule add pref 1 iif lo lookup main\nrule add pref 2 iif lo unreachable\n";
        for priority in 10..15 {
            let selector = match self.random.below(7) {
                0 => format!("from {}", self.prefix(ipv6)),
                1 => format!("to {}", self.prefix(ipv6)),
                2 => format!("iif {}", self.random.pick(&DEVICES)),
                3 => format!("fwmark {}", self.random.pick(&["1", "2/2"])),
                4 => "tos 0x10".into(),
                5 => format!("ipproto {} dport 53-443", self.random.pick(&["tcp", "udp"])),
                _ => format!("not from {} iif p0", self.prefix(ipv6)),
            };
            let action = match self.random.below(12) {
                0 if !selector.starts_with("not") => {
                    self.random.pick(&["blackhole", "prohibit", "unreachable"])
                }
                1 if priority < 14 => "goto 14",
                2 | 3 => "lookup 100 suppress_prefixlength 0",
                _ => self.random.pick(&["lookup 100", "lookup 7000", "lookup main"]),
            };
            writeln!(text, "rule add pref {priority} {selector} {action}").unwrap();
        }
        text
    }
}
