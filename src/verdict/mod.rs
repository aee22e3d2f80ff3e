//! Conclusions drawn from records alone: a build's standing, duels, the ledger and the gate.

pub mod claims;
pub mod duel;
pub mod evidence;
pub mod gate;
pub mod ledger;
pub mod policy;
pub mod sequential;
pub mod stats;
