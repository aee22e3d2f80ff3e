//! Integration tests, as one binary. They need no network: models are built from a seed.

mod sandbox;
mod tiny;

mod adapters;
mod bad_input;
mod budget;
mod damage;
mod diff;
mod faults;
mod formats;
mod forward;
mod goldens;
mod help;
mod hub;
mod judge;
mod keep;
mod merge;
mod merge_goldens;
mod ops;
mod quantize;
mod release;
mod stitch;
mod store;
mod verify;
mod vocabulary;
