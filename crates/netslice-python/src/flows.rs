//! Numbers for five-tuples, by which NumPy can add up a batch.

use crate::batch::{Batch, Headers};
use hashbrown::HashMap;
use netslice::wire::FlowKey;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use std::net::{IpAddr, Ipv6Addr};
use zerocopy::IntoBytes;

/// The source, the destination, the protocol, and the two ports.
type FiveTuple = (String, String, u8, u16, u16);

#[pyclass(module = "netslice._native")]
#[derive(Default)]
pub struct Flows {
    numbers: HashMap<FlowKey, i64>,
    keys: Vec<FlowKey>,
}

fn key_of(row: &Headers) -> Option<FlowKey> {
    let address = |octets: [u8; 16]| match Ipv6Addr::from(octets) {
        address if row.ip_version == 6 => IpAddr::V6(address),
        mapped => mapped.to_canonical(),
    };
    let source = (address(row.src_ip), row.src_port).into();
    let destination = (address(row.dst_ip), row.dst_port).into();
    (row.ip_version != 0).then(|| FlowKey::new(row.protocol, source, destination))
}

#[pymethods]
impl Flows {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// The number of each frame's flow. Zero is for the frames that have none.
    fn index<'py>(&mut self, py: Python<'py>, batch: &Batch) -> Bound<'py, PyBytes> {
        let mut number = |key| {
            *self.numbers.entry(key).or_insert_with(|| {
                self.keys.push(key);
                self.keys.len() as i64
            })
        };
        let numbers: Vec<_> =
            batch.headers.iter().map(|row| key_of(row).map_or(0, &mut number)).collect();
        PyBytes::new(py, numbers.as_bytes())
    }

    fn __len__(&self) -> usize {
        1 + self.keys.len()
    }

    fn key(&self, number: usize) -> Option<FiveTuple> {
        let key = self.keys.get(number.checked_sub(1)?)?;
        let [from, to] = [key.source(), key.destination()];
        Some((from.ip().to_string(), to.ip().to_string(), key.protocol(), from.port(), to.port()))
    }
}
