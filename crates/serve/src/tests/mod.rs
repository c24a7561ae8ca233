//! The endpoint and the scheduler, with servers in this process in place of jobs.

mod endpoint;
mod fake;
mod file;
mod turns;
