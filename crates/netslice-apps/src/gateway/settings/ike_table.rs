//! Reads `[tunnel.ike]`.

use super::{Site, TunnelSettings, key_file, values};
use crate::gateway::{DEFAULT_PORT, Identity, Ike, Proposals};
use netslice::graph::Section;
use netslice::{Error, Result};

/// Reads a list of proposals, or one text with commas.
fn proposals(
    table: &mut Section,
    key: &str,
    parse: fn(&str) -> Result<Proposals>,
) -> Result<Option<Proposals>> {
    let texts = table.list(key, |text| parse(text).map(|_| text.to_owned()))?;
    if texts.is_empty() {
        return Ok(None);
    }
    parse(&texts.join(",")).map(Some).map_err(|error| table.at_heading(error))
}

/// `table` is `[tunnel.ike]`, and `tunnel` is the section that has it.
pub fn read(mut table: Section, tunnel: &mut Section) -> Result<Ike> {
    let psk_file = table.require("psk_file", Section::file_name)?;
    let psk_file = table.resolve_path(psk_file);
    // This error leaves the value out, since that may be a key that was pasted here.
    if let Err(error) = psk_file.metadata() {
        let error = Error::io("psk_file", "find the file that it names", &error);
        return Err(table.at_heading(error.fix("put the key in a file, and name that")));
    }
    let mut ike = Ike::new(key_file::read_psk(&psk_file)?)?;
    ike.local_id = table.get("local_id", str::parse)?;
    ike.remote_id = table.get("remote_id", str::parse)?;
    ike.proposals =
        proposals(&mut table, "proposals", Proposals::for_ike)?.unwrap_or(ike.proposals);
    ike.esp_proposals =
        proposals(&mut table, "esp_proposals", Proposals::for_esp)?.unwrap_or(ike.esp_proposals);
    ike.ike_rekey_time =
        table.get("ike_rekey_time", values::seconds)?.unwrap_or(ike.ike_rekey_time);
    ike.liveness_timeout =
        table.get("liveness_timeout", values::seconds)?.unwrap_or(ike.liveness_timeout);
    table.refuse_unknown_keys()?;
    ike.rekey_time = tunnel.get("rekey_time", values::seconds)?.unwrap_or(ike.rekey_time);
    ike.rekey_bytes = tunnel.get("rekey_bytes", values::volume)?.unwrap_or(ike.rekey_bytes);
    Ok(ike)
}

fn is_same(one: &Option<Identity>, other: &Option<Identity>) -> bool {
    match (one, other) {
        (Some(one), Some(other)) => one.matches(other),
        _ => one == other,
    }
}

impl Site {
    pub(in crate::gateway) fn has_ike(&self) -> bool {
        self.tunnels.iter().any(|settings| settings.tunnel.ike().is_some())
    }

    /// Refuses a new tunnel of IKE that could not run, or whose peer could not be told from another's.
    pub(super) fn check_ike(&self, new: &TunnelSettings) -> Result<()> {
        let Some(ike) = new.tunnel.ike() else { return Ok(()) };
        let refuse = |cause: &str, fix: &str| Err(Error::new(&new.tunnel.name, cause).fix(fix));
        if self.listen_port != DEFAULT_PORT {
            return refuse("IKE needs the ports 500 and 4500", "leave listen_port out");
        }
        let host =
            |settings: &TunnelSettings| settings.remote.as_ref().map(|it| it.host.to_lowercase());
        for old in &self.tunnels {
            let Some(other) = old.tunnel.ike() else { continue };
            let has_same_callers =
                host(old) == host(new) && (old.local == new.local || new.remote.is_none());
            if !has_same_callers {
                continue;
            }
            let name = &old.tunnel.name;
            if is_same(&other.remote_id, &ike.remote_id) && is_same(&other.local_id, &ike.local_id)
            {
                return refuse(
                    &format!("it has the peer and the identities of {name}"),
                    "give each its own remote or remote_id, or make one tunnel of them",
                );
            }
            if old.tunnel.in_udp != new.tunnel.in_udp {
                return refuse(
                    &format!("it has the callers of {name}, and another encapsulation"),
                    "IKE settles that before it knows the caller, so give both the same, or each its own remote",
                );
            }
        }
        Ok(())
    }
}
