//! A real routing table: the corpus's BGP table of 2015-11-01, from the pyasn project.

use netslice::wire::Prefix;
use std::collections::HashMap;
use std::io::{self, BufRead, BufReader};
use std::net::Ipv4Addr;
use std::path::PathBuf;

pub const GATEWAYS: u8 = 16;

pub fn path() -> Option<PathBuf> {
    let path =
        PathBuf::from(std::env::var_os("NETSLICE_CORPUS")?).join("routes/ipasn6_20151101.dat.gz");
    path.exists().then_some(path)
}

/// The IPv4 prefixes, each with one of the gateways, which goes by its origin.
pub fn prefixes() -> io::Result<Vec<(Prefix, u8)>> {
    let file = std::fs::File::open(path().ok_or_else(|| io::Error::other("there is no corpus"))?)?;
    let lines = BufReader::new(flate2::read::GzDecoder::new(file))
        .lines()
        .collect::<io::Result<Vec<_>>>()?;
    let read = |line: &String| {
        let (prefix, origin) = line.split_once('\t')?;
        Some((
            prefix.parse::<Prefix>().ok()?,
            (origin.parse::<u32>().ok()? % u32::from(GATEWAYS)) as u8,
        ))
    };
    Ok(lines.iter().filter_map(read).filter(|(prefix, _)| prefix.network().is_ipv4()).collect())
}

/// The same numbers in every run.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: u64) -> u64 {
        self.0 =
            self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        ((self.0 >> 32) * bound) >> 32
    }

    pub fn shuffle<T>(&mut self, all: &mut [T]) {
        (1..all.len()).rev().for_each(|last| all.swap(last, self.below(last as u64 + 1) as usize));
    }
}

/// An address in each prefix, shuffled, with the gateway that a plain search finds for it.
pub fn destinations(prefixes: &[(Prefix, u8)]) -> Vec<(Ipv4Addr, u8)> {
    let known: HashMap<_, _> = prefixes.iter().copied().collect();
    let mut random = Random(1);
    let mut inside = |&(prefix, _): &(Prefix, u8)| {
        let std::net::IpAddr::V4(network) = prefix.network() else { return None };
        let address =
            Ipv4Addr::from(network.to_bits() + random.below(1 << (32 - prefix.bits())) as u32);
        let gateway =
            (0..=32).rev().find_map(|len| known.get(&Prefix::new(address.into(), len)?))?;
        Some((address, *gateway)).filter(|_| !address.is_loopback() && !address.is_multicast())
    };
    let mut all: Vec<_> = prefixes.iter().filter_map(&mut inside).collect();
    Random(2).shuffle(&mut all);
    all
}
