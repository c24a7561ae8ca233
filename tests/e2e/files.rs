//! The files of a restored job.
