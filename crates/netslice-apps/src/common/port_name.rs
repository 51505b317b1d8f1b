//! Finding a port by the name that a setting or a route file gives it.

use netslice::{Error, Result};

/// Whether `name` stands for the port `spec`: all of `xdp:eth0,queues=2`, `xdp:eth0` or `eth0`.
fn is_name_of(spec: &str, name: &str) -> bool {
    let without_options = spec.split(',').next().unwrap_or(spec);
    let device = without_options.split_once(':').map_or(without_options, |(_, device)| device);
    [spec, without_options, device].contains(&name)
}

/// The index of the port that `name` stands for, by its spec, its device or pipe, or its index.
pub fn find_port<'a>(specs: impl Iterator<Item = &'a str> + Clone, name: &str) -> Result<usize> {
    let mut matching = specs.clone().enumerate().filter(|(_, spec)| is_name_of(spec, name));
    let cause = match (matching.next(), matching.next()) {
        (Some((index, _)), None) => return Ok(index),
        (Some(_), Some(_)) => "several ports have that name",
        (None, _) => match name.parse() {
            Ok(index) if index < specs.clone().count() => return Ok(index),
            _ => "there is no such port",
        },
    };
    let all: Vec<_> = specs.enumerate().map(|(index, spec)| format!("{index} ({spec})")).collect();
    Err(Error::new(format!("`{name}`"), cause).fix(format!("choose from {}", all.join(", "))))
}
