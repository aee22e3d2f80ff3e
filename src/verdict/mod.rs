//! Conclusions drawn from records alone: a build's standing, duels, the ledger and the gate.

pub mod duel;
pub mod evidence;
pub mod gate;
pub mod ledger;
pub mod stats;
