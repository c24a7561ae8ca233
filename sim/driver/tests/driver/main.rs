//! Drives the shared library through its C interface. Each test runs in a process and a folder of its own.

#[macro_use]
mod harness;

mod capture;
mod checkpoint;
mod contexts;
mod devices;
mod faults;
mod kernels;
mod loading;
mod memory;
mod sharing;
mod streams;
