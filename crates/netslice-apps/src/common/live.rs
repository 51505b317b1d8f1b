//! Settings of a stage that follow its graph's file.

use netslice::graph::Settings;
use netslice::{Result, Table, TableReader};

/// Reads a value from a stage's section, and again whenever a reload changes one of `keys`.
pub fn follow<T: Send + Sync + 'static>(
    section: &mut Settings,
    keys: &[&str],
    read: fn(&mut Settings) -> Result<T>,
) -> Result<TableReader<T>> {
    let table = Table::new(read(section)?);
    let reader = table.reader();
    section.on_reload(keys, move |section| {
        let value = read(section)?;
        let table = table.clone();
        Ok(move || {
            table.publish(value);
            Ok(())
        })
    });
    Ok(reader)
}
