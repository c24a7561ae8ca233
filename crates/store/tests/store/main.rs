//! The store through its public interface.

mod common;
mod compressed;
mod crash;
mod damage;
mod file_systems;
mod forge;
mod format;
mod privacy;
mod pruning;
mod saved_files;
mod writing;
