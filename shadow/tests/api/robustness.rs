//! Damaged and oversized input gives an error or the unknown tier, on a small stack.

use gpunap_shadow::{Module, Tier, explain, image_len, limits};

use crate::containers::IMAGES;
use crate::{Random, cases, kernel};

const STACK_BYTES: usize = 512 << 10;

fn on_small_stack(test: impl FnOnce() + Send + 'static) {
    std::thread::Builder::new().stack_size(STACK_BYTES).spawn(test).unwrap().join().unwrap();
}

#[test]
fn truncated_modules_are_unknown() {
    let text = kernel("st.global.u8 [%rd0], 0;");
    let cuts = (text.find("entry").unwrap() + 5..text.len() - 1).map(|len| &text.as_bytes()[..len]);
    let images = IMAGES.into_iter().flat_map(|image| (0..image.len() / 2).step_by(97).map(move |len| &image[..len]));
    for cut in cuts.chain(images) {
        assert_eq!(explain(cut, "k", [1; 3], [1; 3], &[0; 3]).unwrap().tier, Tier::Unknown, "{} bytes", cut.len());
    }
}

#[test]
fn each_limit_gives_a_lower_tier() {
    on_small_stack(|| {
        let numbered = |count, line: fn(usize) -> String| (0..count).map(line).collect::<String>();
        let loops = |depth| {
            let ends = (0..depth).rev().map(|i| format!("setp.lt.s32 %p0, %r5, {i}; @%p0 bra L{i};"));
            numbered(depth, |i| format!("L{i}: add.s32 %r5, %r5, 1;")) + &ends.collect::<String>()
        };
        let deep = "mov.u32 %r5, %r2;".to_owned() + &"mul.hi.s32 %r5, %r5, %r0;".repeat(20_000);
        let calls = numbered(7, |i| format!(".func f{i}() {{ {} }}", format!("call f{};", i + 1).repeat(30)));
        for (text, tier, reason) in [
            (kernel(&("{".repeat(100_000) + &"}".repeat(100_000))), Tier::Unknown, "nested scopes"),
            (kernel(&format!("mov.u32 %r5, {};", "(".repeat(100_000))), Tier::Unknown, "bracket"),
            (kernel(&" ".repeat(limits::KERNEL_BYTES)), Tier::Unknown, "bytes of PTX in a kernel"),
            (kernel(&loops(1000)), Tier::Unknown, "nested loops"),
            (kernel("call f;") + ".func f() { call f; }", Tier::Unknown, "nested calls"),
            (kernel("call f0;") + &calls + ".func f7() {}", Tier::Unknown, "analysis steps"),
            (kernel(&numbered(600, |i| format!("st.u8 [%rd0+{}], 0;", i << 16))), Tier::Guessed, "distinct stores"),
            (kernel(&(deep + "mad.wide.s32 %rd1, %r5, 4, %rd0; st.u8 [%rd1], 0;")), Tier::Guessed, "not followed"),
            (".entry k(.param .b8 all[4000000000][4000000000]) {}".into(), Tier::Unknown, "bytes of parameters"),
        ] {
            let answer = explain(text.as_bytes(), "k", [1; 3], [1; 3], &[0; 3]).unwrap();
            assert!(answer.tier == tier && answer.reason.contains(reason), "{reason}: {answer:?}");
        }
    });
}

fn mutate(bytes: &mut Vec<u8>, random: &mut Random) {
    let words = ["-1", "4294967296", "0x8000000000000000", "{", "}", "[", ";", "%r1", "%rd1", ".s64", "\u{e9}", "\0"];
    let line_at = |bytes: &[u8], at: usize| bytes[..at].iter().rposition(|&byte| byte == b'\n').unwrap_or(0);
    // Binary formats keep what matters in their first bytes.
    let (at, other) = (random.below(bytes.len()) >> random.pick(&[0, 0, 0, 6]), random.below(bytes.len()));
    match random.below(6) {
        0 => bytes[at] = random.below(256) as u8,
        1 => drop(bytes.splice(at..at, random.pick(&words).bytes())),
        2 | 3 => {
            if let Some(digit) = bytes[at..].iter_mut().find(|byte| byte.is_ascii_digit()) {
                *digit = b'0' + random.below(10) as u8;
            }
        }
        _ => {
            let end = line_at(bytes, other);
            let (line, to) = (bytes[line_at(bytes, end)..end].to_vec(), line_at(bytes, at));
            drop(bytes.splice(to..to, line));
        }
    }
}

#[test]
fn mutated_modules_never_panic() {
    on_small_stack(|| {
        let texts: [&[u8]; 3] = [
            include_bytes!("../corpus/cuda/loops.ptx"),
            include_bytes!("../corpus/cuda/calls.ptx"),
            include_bytes!("../corpus/triton/unflatten.ptx"),
        ];
        let (mut refused, mut proved) = (0, 0);
        for seed in 0..cases(400) {
            let mut random = Random::new(seed);
            let mut bytes = random.pick(&[&IMAGES[..], &texts].concat()).to_vec();
            (0..=random.below(12)).for_each(|_| mutate(&mut bytes, &mut random));
            image_len(&bytes);
            let Ok(ptx) = Module::capture(&bytes, Some(90)).and_then(|module| module.open(Some(90))) else {
                refused += 1;
                continue;
            };
            for template in ptx.kernels().filter_map(|name| ptx.template(name).ok()) {
                let params: Vec<_> =
                    (0..template.param_bytes()).map(|_| random.pick(&[0, 0, 0, 1, 127, 255])).collect();
                let mut writes = 0;
                let tier = template.fill([random.pick(&[3, 1 << 30]), 2, 1], [32, 2, 1], &params, &mut |_| writes += 1);
                assert!(writes <= if tier == Tier::Proved { limits::WRITES } else { 0 }, "seed {seed}");
                proved += usize::from(tier == Tier::Proved);
            }
        }
        assert!(refused > 20 && proved > 100, "the mutations reach too little: {refused} refused, {proved} proved");
    });
}
