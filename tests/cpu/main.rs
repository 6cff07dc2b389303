//! Runs the conformance suite and the device tests of the CPU's kernels, or those whose names contain
//! an argument. It is apart from the other tests so that a build for a sanitizer or for another
//! system leaves out the GPUs.

// What the `cpu_` modules take from that crate, which needs every backend, is defined here.
extern crate self as ebbtide_tests;

#[allow(dead_code, reason = "other tests use the rest")]
#[path = "../src/checks.rs"]
mod checks;
#[path = "../tests/devices/cpu_kernels.rs"]
mod cpu_kernels;
#[path = "../tests/devices/cpu_products.rs"]
mod cpu_products;
#[path = "../tests/devices/cpu_streams.rs"]
mod cpu_streams;
#[path = "../tests/devices/cpu_views.rs"]
mod cpu_views;
#[path = "../tests/devices/cpu_windows.rs"]
mod cpu_windows;

use std::time::Instant;

use checks::assert_refused;
use ebbtide::device::Capacity;
use ebbtide::parity::{Lowered, Suite};
use ebbtide::{Context, Cpu, DType, Result, Tensor};

type Test = (String, Box<dyn Fn(&Context) -> Result<()>>);

macro_rules! tests {
    ($($test:ident => Cpu),* $(,)?) => {{
        let module = module_path!().rsplit("::").next().unwrap();
        vec![$((format!("{module}::{}", stringify!($test)), Box::new($test) as _)),*]
    }};
}
use tests;

/// Each group of the suite as it is, and with its kernels lowered.
fn conformance() -> Vec<Test> {
    let names = Suite::new().names();
    let mut groups: Vec<_> = names.iter().filter_map(|name| name.split('/').next()).collect();
    groups.dedup();
    let mut tests: Vec<Test> = Vec::new();
    for group in groups {
        let suite = Suite::new().group(group);
        let body = move |cx: &Context| suite.run(cx)?.into_result().map(drop);
        tests.push((format!("conformance::{group}"), Box::new(body)));
    }
    let lowered = |cx: &Context| {
        let cx = Context::new(Lowered::new(cx.device().clone()));
        Suite::new().filter("/f32/").run(&cx)?.into_result().map(drop)
    };
    tests.push(("lowered".into(), Box::new(lowered)));
    tests
}

fn the_default_limit_is_most_of_the_free_memory(cx: &Context) -> Result<()> {
    let (host, limit) = (Capacity::host().expect("the system says"), cx.memory().stats().limit);
    // Other programs take and return memory meanwhile.
    assert!(host.free / 4 < limit && limit <= host.total / 10 * 9, "{limit} of {host:?}");
    // A shape may have only 2^27 elements where a pointer has 32 bits.
    let (mut held, len) = (Vec::new(), (limit / 8 + 1).min(isize::MAX as usize / 16));
    let refusal = loop {
        match Tensor::zeros([len], DType::F64, cx) {
            Ok(tensor) => held.push(tensor),
            Err(error) => break error,
        }
    };
    assert!(refusal.is_out_of_memory() && held.len() * len * 8 <= limit, "{refusal}");
    drop(held);
    assert_eq!(Tensor::ones([5], DType::F32, cx)?.sum(..)?.item::<f32>()?, 5.0);
    Ok(())
}

fn main() -> Result<()> {
    let own: Vec<Test> = tests![the_default_limit_is_most_of_the_free_memory => Cpu];
    let modules = [
        conformance(),
        cpu_kernels::tests(),
        cpu_products::tests(),
        cpu_streams::tests(),
        cpu_views::tests(),
        cpu_windows::tests(),
        own,
    ];
    let mut tests: Vec<_> = modules.into_iter().flatten().collect();
    let filters: Vec<_> = std::env::args().skip(1).collect();
    // scripts/sanitize gives its filter to other crates' tests too.
    for filter in filters.iter().filter(|_| !cfg!(ebbtide_sanitize)) {
        assert!(tests.iter().any(|(name, _)| name.contains(filter)), "no test is named {filter}");
    }
    tests.retain(|(name, _)| filters.is_empty() || filters.iter().any(|part| name.contains(part)));
    for (name, test) in tests {
        let (cpu, start) = (Cpu::new()?, Instant::now());
        println!("{name} with {}", cpu.instruction_set());
        test(&Context::new(cpu).as_any())?;
        println!("  passed in {:.1} s", start.elapsed().as_secs_f64());
    }
    Ok(())
}
