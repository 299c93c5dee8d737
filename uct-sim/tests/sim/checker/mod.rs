//! Checks the core's promises over random programs, from what a user can observe.
//!
//! `SIM_SEEDS=7` runs one program, and `SIM_SEEDS=0..50000` a range of them.

mod calls;
mod datatypes;
mod forms;
mod history;
mod layout;
mod letters;
mod observer;
mod peers;
mod pending;
mod program;
mod receiving;
mod runner;
mod streams;
mod variations;
mod words;

use std::{
    fmt::Write,
    mem::ManuallyDrop,
    ops::Range,
    panic::{self, AssertUnwindSafe},
};

use uct_sim::{Lie, Model};

use self::{history::Verdict, program::Program, runner::Runner};

const QUICK_SEEDS: Range<u64> = 0..3000;

/// Runs a program. With `trace`, its actions and all that the network did are written there.
fn run(program: &Program, mut trace: Option<&mut String>) -> Verdict {
    let mut write = |network: &uct_sim::Network, action: &dyn std::fmt::Debug| {
        let Some(trace) = &mut trace else { return };
        network.record_trace();
        network.take_trace().iter().for_each(|line| writeln!(trace, "{line}").unwrap());
        writeln!(trace, "{action:?}").unwrap();
    };
    // After a panic the core is in no state to be dropped.
    let mut runner = ManuallyDrop::new(Runner::new(program));
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| runner.run(&mut write)));
    write(&runner.network, &"end");
    let outcome = outcome.and_then(|verdict| {
        panic::catch_unwind(AssertUnwindSafe(|| drop(ManuallyDrop::into_inner(runner))))
            .map(|()| verdict)
    });
    outcome.unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        Err(format!("panic: {}", text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("?")))
    })
}

/// Takes away actions, and then lanes, for as long as the program still fails.
fn shrink(mut program: Program) -> Program {
    let try_edit = |program: &mut Program, edit: &dyn Fn(&mut Program) -> bool| {
        let mut smaller = program.clone();
        let fails = edit(&mut smaller) && run(&smaller, None).is_err();
        if fails {
            *program = smaller;
        }
        fails
    };
    loop {
        let mut shrunk = false;
        for len in [16, 4, 2, 1] {
            for start in (0..program::MAX_ACTIONS).rev() {
                shrunk |= try_edit(&mut program, &|program| {
                    start + len <= program.actions.len()
                        && program.actions.drain(start..start + len).len() > 0
                });
            }
        }
        if !(shrunk | try_edit(&mut program, &Program::remove_last_lane)) {
            return program;
        }
    }
}

/// Says how a program that fails does so, once it has been shrunk.
fn explain(program: Program) -> String {
    let (program, mut trace) = (shrink(program), String::new());
    let problem = run(&program, Some(&mut trace)).unwrap_err();
    let Program { seed, lanes, workers, regions, endpoints, actions, .. } = program;
    let list = |items: Vec<String>| items.join("\n  ");
    format!(
        "{trace}\nlanes:\n  {}\nranks of workers: {workers:?}\n{regions:?}\n{endpoints:?}\n\
         actions:\n  {}\n{problem}\nreplay with SIM_SEEDS={seed}",
        list(lanes.iter().map(|lane| format!("{lane:?}")).collect()),
        list(actions.iter().map(|action| format!("{action:?}")).collect()),
    )
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("SIM_SEEDS") else { return QUICK_SEEDS };
    let number =
        |text: &str| text.trim().parse::<u64>().expect("SIM_SEEDS is a seed, or FIRST..END");
    match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    }
}

#[test]
fn random_programs_keep_the_promises() {
    let seeds = seeds();
    assert!(!seeds.is_empty(), "SIM_SEEDS names no seed");
    for program in seeds.clone().map(Program::generate) {
        assert!(run(&program, None).is_ok(), "{}", explain(program));
    }
    println!("the programs of seeds {seeds:?} kept the promises");
}

/// Room that was made and then left unused; an `Ask` inside a hello; a close behind an offer's data; a
/// reply that is cancelled under a read.
#[test]
fn rare_programs_keep_the_promises() {
    for program in [566_011, 593_778, 680_653, 587_270, 425_536, 173_684].map(Program::plain) {
        assert!(run(&program, None).is_ok(), "{}", explain(program));
    }
}

#[test]
fn a_program_replays_exactly() {
    for program in (0..40).map(Program::generate) {
        let [first, second] = [(); 2].map(|()| {
            let mut trace = String::new();
            (run(&program, Some(&mut trace)), trace)
        });
        assert!(first == second && first.1.contains("wind down"), "seed {}", program.seed);
    }
}

#[test]
fn each_lie_of_a_transport_is_caught_and_shrinks_to_a_few_actions() {
    let lies = [
        Lie::EarlyFlush,
        Lie::IgnoredFence,
        Lie::EarlyAcknowledgement,
        Lie::ShortWrite,
        Lie::RepeatedAtomic,
        Lie::SilentFailure,
        Lie::AbruptClose,
    ];
    for lie in lies {
        let lying = |seed| {
            let mut program = Program::generate(seed);
            program.lanes = program.lanes.into_iter().map(|lane: Model| lane.lie(lie)).collect();
            program
        };
        let caught = (0..2000).map(lying).find(|program| run(program, None).is_err());
        let small = shrink(caught.unwrap_or_else(|| panic!("{lie:?} went unnoticed")));
        let problem = run(&small, None).unwrap_err();
        println!("{lie:?}: seed {}, {} actions: {problem}", small.seed, small.actions.len());
        assert!(small.actions.len() <= 8 && !problem.starts_with("panic"));
        assert_eq!(run(&small, None), Err(problem));
    }
}
