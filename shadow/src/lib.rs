//! Shadow execution: which bytes a CUDA kernel launch may write, worked out on the CPU from the kernel's PTX.
//!
//! | Step | Call | Cost | Where |
//! |---|---|---|---|
//! | A module is loaded | [`image_len`], [`Module::capture`] | one copy of the compressed PTX | loading thread |
//! | Its first kernel is launched | [`Module::open`] | decompression and one scan | background |
//! | A kernel is first launched | [`Ptx::template`] | parsing and symbolic execution | background |
//! | Every launch | [`Template::fill`] | a short arithmetic program, no allocation | launching thread |
//!
//! ```
//! use gpunap_shadow::{Module, Tier};
//!
//! let text = ".version 8.0\n.target sm_90\n.address_size 64
//!     .entry clear(.param .u64 out) {
//!         .reg .b32 %r<1>;
//!         .reg .b64 %rd<2>;
//!         ld.param.u64 %rd0, [out];
//!         mov.u32 %r0, %tid.x;
//!         mad.wide.u32 %rd1, %r0, 4, %rd0;
//!         st.global.u32 [%rd1], 0;
//!     }";
//! let template = Module::capture(text.as_bytes(), None)?.open(Some(90))?.template("clear")?;
//! let mut written = Vec::new();
//! let tier = template.fill([1, 1, 1], [64, 1, 1], &0x1000_u64.to_le_bytes(), &mut |write| written.push(write.hull()));
//! assert_eq!((tier, written[0].clone()), (Tier::Proved, 0x1000..0x1100));
//! # Ok::<(), gpunap_shadow::Error>(())
//! ```

#![forbid(unsafe_code)]

mod analysis;
mod bound;
mod container;
mod error;
mod exec;
mod explain;
mod hash;
pub mod limits;
mod op;
mod program;
mod ptx;
mod symbolic;
mod template;
mod write;

pub use container::{ImageLen, Module, elf_section, image_len};
pub use error::Error;
pub use explain::{Explanation, Span, explain, parse_argument};
pub use ptx::Ptx;
pub use template::{Param, Template, Tier};
pub use write::{Stride, Write};
