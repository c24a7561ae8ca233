//! Lengths of images, and the choice among a fatbin's entries.

use gpunap_shadow::{Error, ImageLen, Module, Tier, image_len, limits};

pub const IMAGES: [&[u8]; 4] = [
    include_bytes!("../corpus/containers/plain.fatbin"),
    include_bytes!("../corpus/containers/lz4.fatbin"),
    include_bytes!("../corpus/containers/zstd.fatbin"),
    include_bytes!("../corpus/containers/triton-add.cubin"),
];

const PTX: u16 = 1;
const CUBIN: u16 = 2;
const LZ4: u64 = 0x2000;
const SPECIFIC: u64 = 0x10_0000;

/// A fatbin with an entry for each kind, architecture and flags. Each PTX names its entry's index in a comment.
fn fatbin(entries: &[(u16, u32, u64)]) -> Vec<u8> {
    let mut image = vec![0x50, 0xed, 0x55, 0xba, 1, 0, 16, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    for (index, &(kind, arch, flags)) in entries.iter().enumerate() {
        let text = format!("{}// {index}", crate::kernel("st.global.u8 [%rd0], 0;"));
        let mut header = [0; 64];
        header[..2].copy_from_slice(&kind.to_le_bytes());
        header[4] = 64;
        header[8..16].copy_from_slice(&text.len().to_le_bytes());
        header[28..32].copy_from_slice(&arch.to_le_bytes());
        header[40..48].copy_from_slice(&flags.to_le_bytes());
        image.extend(header.iter().chain(text.as_bytes()));
    }
    let size = image.len() - 16;
    image[8..16].copy_from_slice(&size.to_le_bytes());
    image
}

/// Follows `image_len` as a caller with only a pointer would. Reading past the image panics.
fn measure(image: &[u8]) -> ImageLen {
    let mut len = 0;
    while let ImageLen::Need(more) = image_len(&image[..len]) {
        assert!(more > len);
        len = more;
    }
    image_len(&image[..len])
}

#[test]
fn lengths_are_found_without_reading_past_the_end() {
    for image in IMAGES {
        assert_eq!(measure(image), ImageLen::Known(image.len()));
    }
    for text in [&b"\0"[..], b"P\0", b"\x7fEL\0", b".version 8.0\0"] {
        assert_eq!(measure(text), ImageLen::Text);
    }
    assert_eq!(measure(b"\xb1\x43\x62\x46"), ImageLen::Wrapper);
    let mut huge = fatbin(&[]);
    huge[12] = 1;
    assert_eq!(measure(&huge), ImageLen::Invalid);
}

#[test]
fn the_ptx_of_the_code_that_runs_is_chosen() {
    let image = fatbin(&[
        (PTX, 75, 0),
        (CUBIN, 80, 0),
        (PTX, 80, 0),
        (CUBIN, 86, 0),
        (PTX, 90, 0),
        (CUBIN, 90, SPECIFIC),
        (PTX, 100, SPECIFIC),
    ]);
    let expected = [
        (70, "6", Tier::Guessed),
        (75, "0", Tier::Proved),
        (80, "2", Tier::Proved),
        (89, "2", Tier::Guessed),
        (90, "4", Tier::Guessed),
        (100, "6", Tier::Proved),
        (103, "4", Tier::Proved),
    ];
    for (sm, entry, tier) in expected {
        let module = Module::capture(&image, Some(sm)).unwrap();
        let ptx = module.open(Some(sm)).unwrap();
        assert_eq!(module.stored_bytes(), ptx.text().len(), "one entry is kept");
        assert_eq!((ptx.text().rsplit(' ').next().unwrap(), ptx.template("k").unwrap().tier()), (entry, tier), "{sm}");
    }
}

#[test]
fn machine_code_alone_is_guessed() {
    let image = fatbin(&[(CUBIN, 90, 0)]);
    assert_eq!(Module::capture(&image, Some(90)).unwrap_err(), Error::NoPtx);
    assert_eq!(gpunap_shadow::explain(&image, "k", [1; 3], [1; 3], &[]).unwrap().tier, Tier::Guessed);
}

#[test]
fn huge_claims_are_refused() {
    let mut bomb = fatbin(&[(PTX, 90, LZ4)]);
    bomb[16 + 60] = 1;
    assert!(matches!(Module::capture(&bomb, None).unwrap().open(None), Err(Error::Limit { .. })));
    let crowded = fatbin(&[(CUBIN, 90, 0); limits::FATBIN_ENTRIES + 1]);
    assert!(matches!(Module::capture(&crowded, None), Err(Error::Limit { .. })));
}
