//! What every layer uses: errors, time, units, counters, and the read-mostly [`table::Table`].

pub mod account;
pub mod counters;
pub mod error;
pub mod table;
pub mod text;
pub mod time;
pub mod units;
