//! What can go wrong while parsing or running.

use std::fmt;

/// Why a module was rejected or a launch stopped.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Error {
    /// The text is not PTX that the parser knows.
    Parse {
        /// Line in the PTX, from 1.
        line: u32,
        /// What is wrong there.
        reason: String,
    },
    /// The dimensions or parameters do not suit the kernel.
    Launch(String),
    /// A thread reached an instruction that the interpreter does not implement.
    Unsupported {
        /// Line in the PTX, from 1.
        line: u32,
        /// The instruction, and what about it is unknown.
        what: String,
    },
    /// An access was misaligned or outside memory.
    Fault {
        /// Line in the PTX, from 1.
        line: u32,
        /// The generic address.
        address: u64,
        /// Whether the access was a write.
        write: bool,
    },
    /// A thread ran `trap`, called something that is no function, or overflowed its stack.
    Trap {
        /// Line in the PTX, from 1.
        line: u32,
    },
    /// In a strict launch, two threads used the same shared memory with no barrier between, and the order matters.
    Race {
        /// Line in the PTX of the later access, from 1.
        line: u32,
    },
    /// In a strict launch, some threads were at a barrier or a warp operation and others elsewhere.
    Divergence {
        /// Line in the PTX, from 1.
        line: u32,
    },
    /// Every live thread of a block waits for a barrier or a warp operation that cannot complete.
    Deadlock,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Parse { line, reason } => write!(f, "PTX line {line}: {reason}"),
            Self::Launch(reason) => write!(f, "invalid launch: {reason}"),
            Self::Unsupported { line, what } => write!(f, "PTX line {line}: cannot interpret {what}"),
            Self::Fault { line, address, write } => {
                let access = if *write { "write" } else { "read" };
                write!(f, "PTX line {line}: misaligned or out-of-bounds {access} at {address:#x}")
            }
            Self::Trap { line } => write!(f, "PTX line {line}: the kernel trapped"),
            Self::Race { line } => write!(f, "PTX line {line}: threads race for shared memory"),
            Self::Divergence { line } => write!(f, "PTX line {line}: not all threads get here together"),
            Self::Deadlock => write!(f, "the threads of a block wait for each other for ever"),
        }
    }
}

impl std::error::Error for Error {}
