//! Integration tests, as one binary. They need no network: models are built from a seed.

mod sandbox;
mod server;
mod tiny;

mod adapters;
mod bad_input;
mod budget;
mod damage;
mod diff;
mod faults;
mod formats;
mod forward;
mod gate;
mod goldens;
mod help;
mod hooks;
mod hub;
mod imports;
mod judge;
mod keep;
mod measured;
mod merge;
mod merge_goldens;
mod ops;
mod quantize;
mod release;
mod remote;
mod served;
mod stitch;
mod store;
mod sweep;
mod verify;
mod vocabulary;
