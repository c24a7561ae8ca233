//! Compressed chunks lie back to back, among raw ones.

use std::fs;
use std::os::unix::fs::MetadataExt;

use gpunap_chunk::{ChunkSource, Extent};
use gpunap_store::{Buffers, Store, StoredChunk};
use serde_json::json;

use crate::common::*;

fn stored_bytes(contents: &[u32]) -> u64 {
    contents.iter().filter(|&&content| content != 0).map(|&content| u64::from(extent(content).len)).sum()
}

fn allocated(store: &Store) -> u64 {
    tree(&store.path().join("packs"))[1..].iter().map(|pack| pack.metadata().unwrap().blocks() * 512).sum()
}

#[test]
fn they_take_their_own_size_and_come_back_in_any_order() {
    let (_folder, writer) = new_store();
    let contents: Vec<u32> = (0..450).map(|n| if n % 20 < 2 { n % 40 } else { WEIGHTS + n }).collect();
    let job = Job::from([(A, contents.clone()), (B, vec![WEIGHTS, WEIGHTS + 1])]);
    let sizes = save(&writer, &job).sizes;
    assert_eq!((sizes.written, sizes.buffers()), (stored_bytes(&contents) + stored_bytes(&job[&B]), chunks(452)));
    assert!((sizes.written..sizes.written * 101 / 100).contains(&allocated(&writer)));
    assert_holds(&writer, 1, &job);
    let some = [449, 3, 4, 299, 21];
    let found = read(&writer.snapshot(1).unwrap(), A, &some).unwrap();
    assert!(*found == *bytes(&some.map(|chunk| contents[chunk as usize])));
    let is_decompressed = |chunk: &StoredChunk| *chunk.data == *bytes(&[job[&chunk.buffer][chunk.chunk as usize]]);
    assert_eq!(writer.verify(Some(&is_decompressed)).unwrap(), []);
}

#[test]
fn pruning_spares_the_pages_that_a_dead_chunk_shares_with_live_ones() {
    let (_folder, writer) = new_store();
    let (mut random, mut contents, mut fresh) = (Random(4), Vec::from_iter(WEIGHTS..WEIGHTS + 40), WEIGHTS + 40..);
    for id in 1..=8 {
        (0..10).for_each(|_| contents[random.below(40)] = fresh.next().unwrap());
        let sizes = save(&writer, &job(contents.clone())).sizes;
        assert!(sizes.written + sizes.reused == stored_bytes(&contents) && (id == 1 || sizes.written < chunks(10)));
        writer.prune(1).unwrap();
        assert_holds(&writer, id, &job(contents.clone()));
        assert!(allocated(&writer) < stored_bytes(&contents) + 40 * 2 * 4096);
    }
}

#[test]
fn a_damaged_one_is_named_and_its_neighbours_are_read() {
    let (_folder, writer) = new_store();
    save(&writer, &job(WEIGHTS..WEIGHTS + 3));
    let start = stored_bytes(&[WEIGHTS]);
    flip(&writer.path().join("packs/1-0.pack"), start + 17, 0);
    let snapshot = writer.snapshot(1).unwrap();
    assert_error(read(&snapshot, A, &[0, 1, 2]), &format!("at byte {start} (chunk 1 of buffer 1 of process 0)"));
    assert!(*read(&snapshot, A, &[2, 0]).unwrap() == *bytes(&[WEIGHTS + 2, WEIGHTS]));
    assert!(writer.verify(None).unwrap().iter().map(|damage| damage.chunk).eq([Some(1)]));
}

#[test]
fn verifying_finds_one_that_was_damaged_before_it_was_stored() {
    struct Flipping;
    impl ChunkSource for Flipping {
        fn read(&self, at: &[Extent], out: &mut [u8]) -> gpunap_chunk::Result<()> {
            Contents.read(at, out).map(|()| out[out.len() - 1] ^= 1)
        }
    }
    let (_folder, writer) = new_store();
    let (pending, index) = (writer.begin().unwrap(), index(A.id, &[WEIGHTS, WEIGHTS + 1]));
    pending.write_buffers(&[Buffers { process: A.process, index: &index, source: &Flipping }]).unwrap();
    pending.commit(json!(null)).unwrap();
    let [damage] = &writer.verify(None).unwrap()[..] else { panic!("one chunk is damaged") };
    assert_eq!((damage.chunk, damage.problem.as_str()), (Some(1), "the chunk cannot be decompressed"));
    assert!(fs::exists(writer.path().join("packs/1-0.damaged")).unwrap());
}
