//! The crate's error type.

/// Why a module, a kernel or a launch description cannot be used.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The input is cut short or does not follow its format.
    #[error("malformed module: {0}")]
    Malformed(String),
    /// The input passes one of the [`limits`](crate::limits).
    #[error("over the limit of {limit} {what}")]
    Limit {
        /// What was counted.
        what: &'static str,
        /// How many are allowed.
        limit: u64,
    },
    /// The input is valid, but beyond the analysis.
    #[error("{0}")]
    Unsupported(String),
    /// The module holds machine code only.
    #[error("the module carries no PTX")]
    NoPtx,
    /// The PTX does not define the kernel.
    #[error("no kernel named `{name}`; the module has {}", list(available))]
    NoSuchKernel {
        /// The name asked for.
        name: String,
        /// The kernels that there are.
        available: Vec<String>,
    },
    /// The arguments or dimensions do not suit the kernel.
    #[error("{0}")]
    BadLaunch(String),
}

impl Error {
    pub(crate) fn malformed(what: impl Into<String>) -> Self {
        Self::Malformed(what.into())
    }

    /// Fails if `count` is above `limit`.
    pub(crate) fn check_limit(count: usize, limit: usize, what: &'static str) -> Result<(), Self> {
        if count > limit { Err(Self::Limit { what, limit: limit as u64 }) } else { Ok(()) }
    }
}

fn list(names: &[String]) -> String {
    const SHOWN: usize = 20;
    match names.len() {
        0 => "no kernels".into(),
        1..=SHOWN => names.join(", "),
        count => format!("{} and {} more", names[..SHOWN].join(", "), count - SHOWN),
    }
}
