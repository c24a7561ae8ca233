//! Cost that grows with the job.
