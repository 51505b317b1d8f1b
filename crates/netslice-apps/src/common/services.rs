//! Registering the stages of an appliance whose stages share a service.

use netslice::graph::{Registry, Service};
use netslice::{Error, Result, Stage};
use std::fmt;

/// Adds a type of stage that is made from a part of the service which its setting `key` names.
pub fn stage_of<Whole: Service, Part: Send + 'static, S: Stage>(
    registry: Registry,
    (key, part): (&'static str, impl Fn(&Whole) -> Part + 'static),
    kind: &str,
    new: fn(&Part) -> S,
) -> Registry {
    registry.stage(kind, move |keys| {
        let part = part(keys.service(key)?);
        Ok(move |_| new(&part))
    })
}

/// Refuses a service unless it has a stage of each `needed` type, and no type twice.
pub fn require_stages(thing: impl fmt::Display, needed: &[&str], stages: &[String]) -> Result<()> {
    let count = |kind: &str| stages.iter().filter(|stage| *stage == kind).count();
    if let Some(kind) = needed.iter().find(|kind| count(kind) == 0) {
        return Err(Error::new(thing, format!("it needs a stage of type {kind}")).fix("add one"));
    }
    stages.iter().find(|kind| count(kind) > 1).map_or(Ok(()), |kind| {
        Err(Error::new(thing, format!("it has several stages of type {kind}"))
            .fix("keep one, and give that replicas"))
    })
}
