//! One thread, and the instructions that need no other thread.

use crate::ir::{Compute, Inst, Kind, Op, Operand, Program, Space, Special, Type};
use crate::memory::{CODE_WINDOW, Spaces};
use crate::strict::{Access, Strict};
use crate::{Error, Param, float};

/// Instructions in one turn. Turns end so that a thread that spins on a lock lets its holder go on.
const TURN: u64 = 1 << 14;
const MAX_CALL_DEPTH: usize = 1024;
const MAX_STACK: usize = 1 << 24;

/// What the threads of a launch share.
pub struct Launch<'a> {
    pub program: &'a Program,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub ctaid: [u32; 3],
    pub dynamic_shared: u32,
    pub spaces: Spaces<'a>,
    pub strict: Option<Strict>,
}

#[derive(Debug, Clone, Copy, Default)]
pub enum State<'a> {
    Ready,
    /// At a barrier or a warp operation, which the scheduler completes.
    Waiting(&'a Inst),
    #[default]
    Finished,
}

#[derive(Debug, Clone, Copy, Default)]
struct Frame {
    function: usize,
    next: usize,
    registers: usize,
    local: usize,
}

#[derive(Debug, Default)]
pub struct Thread<'a> {
    pub state: State<'a>,
    /// Position in the block, with x counting fastest.
    index: u32,
    tid: [u32; 3],
    frame: Frame,
    callers: Vec<Frame>,
    registers: Vec<u64>,
    local: Vec<u8>,
    carry: bool,
    clock: u64,
}

impl<'a> Thread<'a> {
    pub fn new(index: u32, [x, y, _]: [u32; 3]) -> Self {
        Self { index, tid: [index % x, index / x % y, index / (x * y)], ..Self::default() }
    }

    /// Starts the kernel afresh. Registers and local memory keep what the last block left, as on a GPU.
    pub fn start(&mut self, program: &Program, kernel: usize) {
        self.state = State::Ready;
        self.frame = Frame { function: kernel, ..Frame::default() };
        self.callers.clear();
        self.fit_stack(program);
    }

    fn fit_stack(&mut self, program: &Program) {
        let function = &program.functions[self.frame.function];
        self.registers.resize(self.frame.registers + function.registers, 0);
        self.local.resize(self.frame.local + function.frame, 0);
    }

    #[inline]
    pub fn get(&self, launch: &Launch, operand: Operand) -> u64 {
        match operand {
            Operand::Register(register) => self.registers[self.frame.registers + register as usize],
            Operand::Constant(value) => value,
            _ => self.get_rare(launch, operand),
        }
    }

    fn get_rare(&self, launch: &Launch, operand: Operand) -> u64 {
        let lane = self.index % 32;
        match operand {
            Operand::Register(_) | Operand::Constant(_) => self.get(launch, operand),
            Operand::Not(register) => !self.get(launch, Operand::Register(register)),
            Operand::Local(offset) => self.frame.local as u64 + u64::from(offset),
            Operand::Argument { offset, .. } => {
                Space::Local.generic_address(self.frame.local as u64 + u64::from(offset))
            }
            Operand::Variable(index) => launch.spaces.variable_address(index),
            Operand::DynamicShared => launch.program.static_shared as u64,
            Operand::Sink => 0,
            Operand::Special(special) => match special {
                Special::Tid(axis) => self.tid[usize::from(axis)].into(),
                Special::Ntid(axis) => launch.block[usize::from(axis)].into(),
                Special::Ctaid(axis) => launch.ctaid[usize::from(axis)].into(),
                Special::Nctaid(axis) => launch.grid[usize::from(axis)].into(),
                Special::Lane => lane.into(),
                Special::Warp => (self.index / 32).into(),
                Special::LaneMask(relation) => {
                    (0..32).filter(|other| relation.holds(other.partial_cmp(&lane))).map(|other| 1 << other).sum()
                }
                Special::DynamicSharedSize => launch.dynamic_shared.into(),
                Special::Clock => self.clock,
            },
        }
    }

    /// The first four sources, and zeros for those that are absent.
    #[inline]
    pub fn sources(&self, launch: &Launch, inst: &Inst) -> [u64; 4] {
        let mut values = [0; 4];
        for (value, &operand) in values.iter_mut().zip(&inst.src) {
            *value = self.get(launch, operand);
        }
        values
    }

    /// Sets destination number `index`, if the instruction has one.
    #[inline]
    pub fn put(&mut self, inst: &Inst, index: usize, value: u64) {
        if let Some(&Operand::Register(register)) = inst.dst.get(index) {
            self.registers[self.frame.registers + register as usize] = value;
        }
    }

    /// The generic address that a base and an offset at the start of `operands` give.
    pub fn address(&self, launch: &Launch, space: Space, operands: &[Operand]) -> u64 {
        space.generic_address(self.get(launch, operands[0]).wrapping_add(self.get(launch, operands[1])))
    }

    pub fn read(&self, launch: &mut Launch, inst: &Inst, address: u64, bytes: &mut [u8]) -> Result<(), Error> {
        let aligned = address & (bytes.len().next_power_of_two() as u64 - 1) == 0;
        if aligned && launch.spaces.read(&self.local, address, bytes).is_ok() {
            return self.watch(launch, inst, Access::Read, address, bytes.len());
        }
        Err(Error::Fault { line: inst.line, address, write: false })
    }

    pub fn write(&mut self, launch: &mut Launch, inst: &Inst, address: u64, bytes: &[u8]) -> Result<(), Error> {
        let aligned = address & (bytes.len() as u64 - 1) == 0;
        if aligned && launch.spaces.write(&mut self.local, address, bytes).is_ok() {
            return self.watch(launch, inst, Access::Write, address, bytes.len());
        }
        Err(Error::Fault { line: inst.line, address, write: true })
    }

    fn watch(&self, launch: &mut Launch, inst: &Inst, access: Access, address: u64, len: usize) -> Result<(), Error> {
        let Some(strict) = launch.strict.as_mut().filter(|_| Space::of(address) == Space::Shared) else {
            return Ok(());
        };
        let access = if matches!(inst.op, Op::Atomic(..)) { Access::Atomic } else { access };
        match strict.races(self.index, access, Space::Shared.own_address(address) as usize, len) {
            true => Err(Error::Race { line: inst.line }),
            false => Ok(()),
        }
    }

    /// Runs until the thread waits, finishes or has used its turn.
    pub fn run(&mut self, launch: &mut Launch<'a>) -> Result<(), Error> {
        let program = launch.program;
        let end = self.clock + TURN;
        while matches!(self.state, State::Ready) && self.clock < end {
            self.clock += 1;
            let Some(inst) = program.functions[self.frame.function].code.get(self.frame.next) else {
                self.leave(program);
                continue;
            };
            self.frame.next += 1;
            if inst.guard.is_none_or(|guard| self.get(launch, guard) & 1 != 0) {
                self.step(launch, inst)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn step(&mut self, launch: &mut Launch<'a>, inst: &'a Inst) -> Result<(), Error> {
        let sources @ [a, b, c, _] = self.sources(launch, inst);
        match inst.op {
            Op::Compute(compute) => self.put(inst, 0, compute(inst, sources)),
            Op::Carry { terms, subtract, carry_in, carry_out } => {
                let ty = Type { kind: Kind::Unsigned, ..inst.ty };
                let (left, right) = terms(inst.ty, sources);
                let right = ty.value(right) + i128::from(carry_in && self.carry);
                let sum = if subtract { ty.value(left) - right } else { ty.value(left) + right };
                if carry_out {
                    self.carry = sum >> ty.bits != 0;
                }
                self.put(inst, 0, sum as u64);
            }
            Op::Pack => {
                let part = Type { bits: inst.ty.bits / inst.src.len() as u8, ..Type::U32 };
                let parts = sources[..inst.src.len()].iter().rev();
                self.put(inst, 0, parts.fold(0, |whole, &value| whole << part.bits | part.extend(value)));
            }
            Op::Unpack => {
                let width = usize::from(inst.ty.bits) / inst.dst.len();
                (0..inst.dst.len()).for_each(|index| self.put(inst, index, a >> (index * width)));
            }
            Op::Convert(from) => {
                let convert = |raw| float::convert(inst.ty, from, inst.modes, raw);
                self.put(inst, 0, if inst.ty.pair { convert(a) << 16 | convert(b) } else { convert(a) });
            }
            Op::Compare(relation, join) => {
                let holds = |a, b| relation.holds(float::compare(inst.ty, inst.modes, a, b));
                let first = holds(a, b);
                let second = if inst.ty.pair { holds(a >> 16, b >> 16) } else { !first };
                for (index, value) in [first, second].map(u64::from).into_iter().enumerate() {
                    self.put(inst, index, join.map_or(value, |join| join(inst, [value, c, 0, 0])));
                }
            }
            Op::Set(relation, from, yes) => {
                self.put(inst, 0, if relation.holds(float::compare(from, inst.modes, a, b)) { yes } else { 0 });
            }
            Op::ToGeneric(space) => self.put(inst, 0, space.generic_address(a)),
            Op::FromGeneric(space) => self.put(inst, 0, space.own_address(a)),
            Op::IsSpace(space) => self.put(inst, 0, (Space::of(a) == space).into()),
            Op::Load(space) => self.load(launch, inst, space.generic_address(a.wrapping_add(b)))?,
            Op::Store(space) => self.store(launch, inst, space.generic_address(a.wrapping_add(b)))?,
            Op::Atomic(space, update) => self.atomic(launch, inst, space.generic_address(a.wrapping_add(b)), update)?,
            Op::CopyToShared => self.copy_to_shared(launch, inst)?,
            Op::Branch(target) => self.frame.next = target,
            Op::BranchTable(ref targets) => {
                self.frame.next = *targets.get(a as u32 as usize).ok_or(Error::Trap { line: inst.line })?;
            }
            Op::Call => self.call(launch.program, inst, a)?,
            Op::Return => self.leave(launch.program),
            Op::Exit => self.state = State::Finished,
            Op::Trap => return Err(Error::Trap { line: inst.line }),
            Op::Nothing => {}
            Op::Barrier(_) | Op::Warp(_) => self.state = State::Waiting(inst),
            Op::Unsupported(ref what) => return Err(Error::Unsupported { line: inst.line, what: what.to_string() }),
        }
        Ok(())
    }

    fn load(&mut self, launch: &mut Launch, inst: &Inst, address: u64) -> Result<(), Error> {
        let (mut bytes, size) = ([0; 72], inst.ty.bytes());
        self.read(launch, inst, address, &mut bytes[..size * inst.dst.len()])?;
        for index in 0..inst.dst.len() {
            let word = std::array::from_fn(|byte| bytes[index * size + byte]);
            self.put(inst, index, inst.ty.extend(u64::from_le_bytes(word)));
        }
        Ok(())
    }

    fn store(&mut self, launch: &mut Launch, inst: &Inst, address: u64) -> Result<(), Error> {
        let (mut bytes, size, values) = ([0; 72], inst.ty.bytes(), &inst.src[2..]);
        for (index, &value) in values.iter().enumerate() {
            bytes[index * size..][..8].copy_from_slice(&self.get(launch, value).to_le_bytes());
        }
        self.write(launch, inst, address, &bytes[..size * values.len()])
    }

    fn atomic(&mut self, launch: &mut Launch, inst: &Inst, address: u64, update: Compute) -> Result<(), Error> {
        let size = inst.ty.bytes();
        // Compare-and-swap has two operands for its one result; everything else has one for each element.
        let operands_each = if inst.dst.len() == 1 { 2 } else { 1 };
        for (index, operands) in inst.src[2..].chunks(operands_each).enumerate() {
            let (mut old, address) = ([0; 8], address.wrapping_add((index * size) as u64));
            self.read(launch, inst, address, &mut old[..size])?;
            let old = u64::from_le_bytes(old);
            let [b, c] = [operands[0], operands[operands.len() - 1]].map(|operand| self.get(launch, operand));
            self.write(launch, inst, address, &update(inst, [old, b, c, 0]).to_le_bytes()[..size])?;
            self.put(inst, index, old);
        }
        Ok(())
    }

    /// `cp.async`, which completes at once. What the source does not supply is zero.
    fn copy_to_shared(&mut self, launch: &mut Launch, inst: &Inst) -> Result<(), Error> {
        let size = self.get(launch, inst.src[4]) as usize;
        let supplied = inst.src.get(5).map_or(size, |&operand| size.min(self.get(launch, operand) as u32 as usize));
        let (to, from) =
            (self.address(launch, Space::Shared, &inst.src), self.address(launch, Space::Global, &inst.src[2..]));
        let mut bytes = [0; 16];
        if supplied > 0 {
            self.read(launch, inst, from, &mut bytes[..supplied])?;
        }
        self.write(launch, inst, to, &bytes[..size])
    }

    fn call(&mut self, program: &Program, inst: &Inst, address: u64) -> Result<(), Error> {
        let trap = Error::Trap { line: inst.line };
        let index = address.wrapping_sub(CODE_WINDOW) as usize;
        let callee = program.functions.get(index).filter(|callee| !callee.is_kernel).ok_or(trap.clone())?;
        if !callee.is_defined {
            return Err(Error::Unsupported { line: inst.line, what: format!("a call to external `{}`", callee.name) });
        }
        if self.callers.len() == MAX_CALL_DEPTH || self.local.len() > MAX_STACK {
            return Err(trap);
        }
        let caller = self.frame;
        self.callers.push(caller);
        let local = self.local.len().next_multiple_of(64);
        self.frame = Frame { function: index, next: 0, registers: self.registers.len(), local };
        self.fit_stack(program);
        for (outer, inner, size) in slots(&inst.src[1..], &callee.params, caller, self.frame) {
            self.local.copy_within(outer..outer + size, inner);
        }
        Ok(())
    }

    fn leave(&mut self, program: &Program) {
        let Some(caller) = self.callers.pop() else {
            self.state = State::Finished;
            return;
        };
        let call = &program.functions[caller.function].code[caller.next - 1];
        let results = &program.functions[self.frame.function].results;
        for (outer, inner, size) in slots(&call.dst, results, caller, self.frame) {
            self.local.copy_within(inner..inner + size, outer);
        }
        self.frame = caller;
        self.fit_stack(program);
    }
}

/// For each argument or result of a call: its local address in the caller, that in the callee, and its size.
fn slots(
    actual: &[Operand],
    formal: &[Param],
    caller: Frame,
    callee: Frame,
) -> impl Iterator<Item = (usize, usize, usize)> {
    actual.iter().zip(formal).filter_map(move |(actual, formal)| match *actual {
        Operand::Argument { offset, size } => {
            Some((caller.local + offset as usize, callee.local + formal.offset, formal.size.min(size as usize)))
        }
        _ => None,
    })
}
