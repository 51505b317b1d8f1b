//! A real routing table: the corpus's BGP table of 2015-11-01, from the pyasn project.

use crate::random::Random;
use netslice::wire::Prefix;
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

/// The routes are spread over this many next hops, which are numbered from 0.
pub const GATEWAYS: u8 = 16;

#[derive(Clone, Copy)]
pub struct Route {
    pub prefix: Prefix,
    pub gateway: u8,
}

impl Route {
    /// A line has a prefix and its origin AS, which picks the gateway.
    fn parse(line: &str) -> Option<Self> {
        let (prefix, origin) = line.split_once('\t')?;
        let origin: u32 = origin.parse().ok()?;
        Some(Route { prefix: prefix.parse().ok()?, gateway: (origin % u32::from(GATEWAYS)) as u8 })
    }
}

/// An address, and the gateway of its longest matching prefix.
#[derive(Clone, Copy)]
pub struct Destination {
    pub address: Ipv4Addr,
    pub gateway: u8,
}

/// The table's file, if there is a corpus.
pub fn path() -> Option<PathBuf> {
    let corpus = PathBuf::from(std::env::var_os("NETSLICE_CORPUS")?);
    let path = corpus.join("routes/ipasn6_20151101.dat.gz");
    path.exists().then_some(path)
}

/// The table's IPv4 routes.
pub fn routes() -> io::Result<Vec<Route>> {
    let path = path().ok_or_else(|| io::Error::other("there is no corpus"))?;
    let mut routes = Vec::new();
    for line in BufReader::new(flate2::read::GzDecoder::new(File::open(path)?)).lines() {
        if let Some(route) = Route::parse(&line?)
            && route.prefix.network().is_ipv4()
        {
            routes.push(route);
        }
    }
    Ok(routes)
}

/// A random address in each prefix, shuffled. The gateways come from a naive search, so that the
/// FIB can be checked against them.
pub fn destinations(routes: &[Route]) -> Vec<Destination> {
    let gateways: HashMap<_, _> = routes.iter().map(|it| (it.prefix, it.gateway)).collect();
    let mut random = Random(1);
    let mut destinations = Vec::new();
    for Route { prefix, .. } in routes {
        let IpAddr::V4(network) = prefix.network() else { continue };
        let host = random.below(1 << (32 - prefix.bits())) as u32;
        let address = Ipv4Addr::from(network.to_bits() + host);
        if address.is_loopback() || address.is_multicast() {
            continue;
        }
        let longest =
            (0..=32).rev().find_map(|len| gateways.get(&Prefix::new(address.into(), len)?));
        if let Some(&gateway) = longest {
            destinations.push(Destination { address, gateway });
        }
    }
    Random(2).shuffle(&mut destinations);
    destinations
}
