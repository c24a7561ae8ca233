//! Symbolic execution of a kernel, for all threads at once. It yields each global store's address, and the facts
//! that hold whenever the store happens.

mod classify;
mod compute;
mod graph;
mod loops;
mod memory;
mod state;

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use crate::ptx::{Function, Instruction, Operand};
use crate::symbolic::{Atom, Lit, Poly, Terms, origin};
use crate::{Error, Param, Ptx, Tier, limits};
use classify::{Class, Prepared};
use state::{Field, State, Value};

/// Functions of the driver that write none of the application's memory.
const HARMLESS: [&str; 2] = ["vprintf", "__assertfail"];

pub(crate) struct Store {
    pub address: Poly,
    pub width: u64,
    /// Whether the address is generic, so that it may lead to shared or local memory.
    pub is_generic: bool,
    pub facts: Vec<Lit>,
}

pub(crate) struct Outcome {
    pub terms: Terms,
    pub stores: Vec<Store>,
    /// The worst thing met that is not a plain store.
    pub doubt: Option<(Tier, String)>,
}

pub(crate) fn run(ptx: &Ptx, kernel: &str, params: &[Param]) -> Result<Outcome, Error> {
    let mut terms = Terms::new();
    let id = terms.fresh_id();
    let lane = terms.atom(Atom::Any { id, most: 31 });
    let mut machine = Machine {
        ptx,
        params,
        terms,
        lane,
        functions: HashMap::new(),
        parsed_bytes: 0,
        records: Vec::new(),
        stores: Vec::new(),
        doubt: None,
        is_rehearsal: false,
        call_depth: 0,
        loop_depth: 0,
    };
    let code = machine.prepare(kernel)?;
    machine.function(&code, State { values: vec![Value::Unknown; code.slot_count], facts: Vec::new() })?;
    machine.terms.check_steps()?;
    Ok(Outcome { terms: machine.terms, stores: machine.stores, doubt: machine.doubt })
}

struct Machine<'a> {
    ptx: &'a Ptx,
    params: &'a [Param],
    terms: Terms,
    lane: Poly,
    functions: HashMap<&'a str, Rc<Prepared<'a>>>,
    parsed_bytes: usize,
    records: Vec<Vec<Field>>,
    stores: Vec<Store>,
    doubt: Option<(Tier, String)>,
    /// Set during the pass that only finds a loop's steps.
    is_rehearsal: bool,
    call_depth: usize,
    loop_depth: usize,
}

/// States on their way to a block, or to `RETURN`.
type Edges = Vec<(usize, State)>;
const RETURN: usize = usize::MAX;

/// One instruction being executed.
struct Step<'s, 'a> {
    machine: &'s mut Machine<'a>,
    code: &'s Prepared<'a>,
    state: &'s mut State,
    instruction: &'s Instruction<'a>,
    guard: Lit,
}

impl<'a> Machine<'a> {
    fn prepare(&mut self, name: &'a str) -> Result<Rc<Prepared<'a>>, Error> {
        if let Some(code) = self.functions.get(name) {
            return Ok(code.clone());
        }
        let missing = || Error::Unsupported(format!("it calls `{name}`, which is not in the module"));
        let source = self.ptx.source(name).ok_or_else(missing)?;
        self.parsed_bytes += source.len();
        Error::check_limit(self.parsed_bytes, limits::KERNEL_BYTES, "bytes of PTX in a kernel")?;
        let code = Rc::new(Prepared::new(Function::parse(source)?)?);
        self.functions.insert(name, code.clone());
        Ok(code)
    }

    fn doubt(&mut self, tier: Tier, reason: String) {
        if !self.is_rehearsal && self.doubt.as_ref().is_none_or(|(worst, _)| tier > *worst) {
            self.doubt = Some((tier, reason));
        }
    }

    /// Runs a function, and gives the state in which it returns, if it can.
    fn function(&mut self, code: &Prepared<'a>, entry: State) -> Result<Option<State>, Error> {
        let mut result = None;
        for (_, state) in self.region(code, None, entry)? {
            state.arrive(&mut result, &mut self.terms);
        }
        Ok(result)
    }

    /// Runs each block of a whole function, or of one iteration of the loop at `header`, after all that lead to it.
    /// Returns the edges that go back to the header or leave the region.
    fn region(&mut self, code: &Prepared<'a>, header: Option<usize>, entry: State) -> Result<Edges, Error> {
        let mut waiting = BTreeMap::from([(header.unwrap_or(0), Some(entry))]);
        let mut leaving = Edges::new();
        while let Some((number, Some(state))) = waiting.pop_first() {
            let edges = if code.blocks[number].members.is_empty() || header == Some(number) {
                self.block(code, number, state)?
            } else {
                self.repeat(code, number, state)?
            };
            for (target, state) in edges {
                self.terms.check_steps()?;
                if target != RETURN && code.blocks[target].parent == header {
                    state.arrive(waiting.entry(target).or_default(), &mut self.terms);
                } else if target != RETURN || !code.function.outputs.is_empty() {
                    leaving.push((target, state));
                }
            }
        }
        Ok(leaving)
    }

    fn block(&mut self, code: &Prepared<'a>, number: usize, mut state: State) -> Result<Edges, Error> {
        let block = &code.blocks[number];
        let mut edges = Edges::new();
        for index in block.instructions.clone() {
            self.terms.charge(1);
            self.terms.check_steps()?;
            let (instruction, class) = (&code.function.instructions[index], code.classes[index]);
            let mut step = Step { machine: self, code, state: &mut state, instruction, guard: Lit::TRUE };
            let Some(taken) = step.execute(class)? else { continue };
            for &target in block.targets.iter().chain((instruction.opcode == "ret").then_some(&RETURN)) {
                self.terms.check_steps()?;
                let mut branch = state.fork(&mut self.terms);
                if self.terms.assume(&mut branch.facts, taken) {
                    edges.push((target, branch));
                }
            }
            if !self.terms.assume(&mut state.facts, !taken) {
                return Ok(edges);
            }
        }
        edges.extend(block.next.map(|next| (next, state)));
        Ok(edges)
    }
}

impl<'a> Step<'_, 'a> {
    /// For an instruction that leaves its block, returns the condition under which it does.
    fn execute(&mut self, class: Class) -> Result<Option<Lit>, Error> {
        let instruction = self.instruction;
        let mut matters = matches!(class, Class::Writes | Class::Calls | Class::Leaves | Class::Unknown);
        classify::for_each_result(instruction, class, &mut |reg| matters |= self.code.slots[reg].is_some());
        if !matters {
            return Ok(None);
        }
        self.machine.terms.charge(instruction.operands.len() + instruction.modifiers.len());
        self.guard = instruction.guard.as_ref().map_or(Lit::TRUE, |guard| self.predicate(guard));
        let is_followed = match class {
            Class::Leaves => return Ok(Some(self.guard)),
            _ if self.guard == Lit::FALSE => true,
            Class::Computes => self.compute().is_some(),
            Class::Calls => self.call()?,
            Class::Writes => {
                self.write();
                false
            }
            Class::Unknown => {
                let has_address = instruction.operands.iter().any(|operand| matches!(operand, Operand::Address(..)));
                let tier = if has_address { Tier::Unknown } else { Tier::Guessed };
                self.machine.doubt(tier, format!("the instruction `{}` is not known", instruction.mnemonic()));
                false
            }
            Class::Clobbers | Class::Inert => false,
        };
        if !is_followed {
            self.clobber(class);
        }
        Ok(None)
    }

    fn clobber(&mut self, class: Class) {
        let Self { machine, code, state, instruction, .. } = self;
        let is_wide = classify::is_wide(instruction);
        let origin = match instruction.opcode {
            "alloca" => origin::NUMBER,
            // To index an array in a by-value struct, a kernel copies the struct to local memory.
            "ld" if is_wide && machine.call_depth == 0 && !code.may_load_pointers => origin::ARGUMENT,
            _ if is_wide || class == Class::Calls => origin::MEMORY,
            _ => origin::NUMBER,
        };
        classify::for_each_result(instruction, class, &mut |reg| {
            machine.terms.charge(1);
            if let Some(slot) = code.slots[reg] {
                state.values[slot] = Value::Int(machine.terms.opaque(origin));
            }
        });
    }

    /// The facts under which the instruction takes effect, unless it never does.
    fn facts(&mut self) -> Option<Vec<Lit>> {
        let mut facts = self.state.facts.clone();
        self.machine.terms.charge(facts.len() / 8);
        self.machine.terms.assume(&mut facts, self.guard).then_some(facts)
    }

    /// Runs the callee in place. Returns whether its results were set.
    fn call(&mut self) -> Result<bool, Error> {
        let (results, name, arguments): (&[_], _, &[_]) = match &self.instruction.operands[..] {
            [Operand::Name(name, "")] => (&[], name, &[]),
            [Operand::Name(name, ""), Operand::List(arguments)] => (&[], name, arguments),
            [Operand::List(results), Operand::Name(name, "")] => (results, name, &[]),
            [Operand::List(results), Operand::Name(name, ""), Operand::List(arguments)] => (results, name, arguments),
            _ => return Err(Error::Unsupported("it calls a function through a pointer".into())),
        };
        if HARMLESS.contains(name) && self.machine.ptx.source(name).is_none() {
            return Ok(false);
        }
        let callee = self.machine.prepare(name)?;
        let Function { inputs, outputs, .. } = &callee.function;
        if inputs.len() != arguments.len() || outputs.len() != results.len() {
            return Err(Error::malformed(format!("a call of `{name}` has the wrong number of arguments")));
        }
        let Some(facts) = self.facts() else { return Ok(true) };
        let mut entry = State { values: vec![Value::Unknown; callee.slot_count], facts };
        self.machine.terms.charge(callee.slot_count / 8 + inputs.len() + outputs.len());
        for (&input, argument) in inputs.iter().zip(arguments) {
            if let Some(slot) = callee.slots[input] {
                entry.values[slot] = self.value(argument);
            }
        }
        self.machine.call_depth += 1;
        Error::check_limit(self.machine.call_depth, limits::CALL_DEPTH, "nested calls")?;
        let exit = self.machine.function(&callee, entry)?;
        self.machine.call_depth -= 1;
        let Some(exit) = exit else { return Ok(false) };
        for (&output, result) in outputs.iter().zip(results) {
            self.set(result, callee.slots[output].map_or(Value::Unknown, |slot| exit.values[slot]));
        }
        Ok(true)
    }

    fn value(&mut self, operand: &Operand) -> Value {
        let terms = &mut self.machine.terms;
        Value::Int(match *operand {
            Operand::Reg(reg) => return self.code.slots[reg].map_or(Value::Unknown, |slot| self.state.values[slot]),
            Operand::Number(value) => terms.constant(value.into()),
            Operand::Param(index) => {
                let base = terms.atom(Atom::ParamBase);
                terms.offset(base, self.machine.params.get(index).map_or(-1, |param| param.offset as i128))
            }
            Operand::Name(name @ ("%nctaid" | "%ntid" | "%ctaid" | "%tid"), axis @ ("x" | "y" | "z")) => {
                let dim = axis.as_bytes()[0] - b'x' + if name.ends_with("tid") { 3 } else { 0 };
                terms.atom(if name.starts_with("%n") { Atom::Dim(dim) } else { Atom::Index { dim, of_leader: false } })
            }
            Operand::Name("%laneid", "") => self.machine.lane,
            Operand::Name("WARP_SZ", "") => terms.constant(32),
            Operand::Name(name, _) => {
                terms.opaque(if name.starts_with('%') { origin::NUMBER } else { origin::VARIABLE })
            }
            _ => return Value::Unknown,
        })
    }

    fn integer(&mut self, operand: &Operand) -> Poly {
        match self.value(operand) {
            Value::Int(poly) => poly,
            _ => {
                // This also forgets a `.param` variable whose address is being taken.
                let poly = self.machine.terms.opaque(origin::MEMORY);
                self.remember(operand, Value::Int(poly));
                poly
            }
        }
    }

    fn predicate(&mut self, operand: &Operand) -> Lit {
        match *operand {
            Operand::Not(reg) => !self.predicate(&Operand::Reg(reg)),
            Operand::Number(value) => Lit::TRUE.negated_if(value == 0),
            _ => match self.value(operand) {
                Value::Pred(lit) => lit,
                _ => {
                    let lit = self.machine.terms.free();
                    self.remember(operand, Value::Pred(lit));
                    lit
                }
            },
        }
    }

    /// Names the unknown value of a register, so that later reads agree with this one.
    fn remember(&mut self, operand: &Operand, value: Value) {
        if let Operand::Reg(reg) = *operand
            && let Some(slot) = self.code.slots[reg]
        {
            self.state.values[slot] = value;
        }
    }

    /// Sets a register, in the threads for which the guard holds.
    fn set(&mut self, operand: &Operand, value: Value) {
        let Self { machine, code, state, guard, .. } = self;
        operand.for_each_reg(&mut |reg| {
            let Some(slot) = code.slots[reg] else { return };
            state.values[slot] = match (value, state.values[slot]) {
                _ if !matches!(operand, Operand::Reg(_)) => Value::Unknown,
                _ if *guard == Lit::TRUE => value,
                (Value::Int(new), Value::Int(old)) => Value::Int(machine.terms.select(*guard, new, old)),
                (Value::Int(new), _) => Value::Int(machine.terms.blur(new, new)),
                (Value::Pred(new), Value::Pred(old)) => Value::Pred(machine.terms.choose(*guard, new, old)),
                _ => Value::Unknown,
            };
        });
    }
}
