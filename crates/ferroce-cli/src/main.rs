//! The `ferroce` command.

mod backend;
mod check;
mod child;
mod devices;
mod doctor;
mod env;
mod explain;
mod inject;
mod instruments;
mod library;
mod manual;
mod mpi;
mod offer;
mod peer;
mod perf;
mod ping;
mod run;
mod settings;
mod status;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// RDMA with no RDMA hardware, kernel module, daemon or root.
#[derive(Parser)]
#[command(name = "ferroce", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    settings: settings::Settings,
}

#[derive(Subcommand)]
enum Command {
    /// Run a program on ferroce's libibverbs and librdmacm
    Run(run::Run),
    /// Run a program, and find the RDMA bugs that hardware hides
    Check(check::Check),
    /// Connect, and time a few verified round trips
    Ping(ping::Ping),
    /// Measure latency, bandwidth, message rate and connection rate
    Perf(perf::Perf),
    /// Check what works on this host, and what would be faster
    Doctor(doctor::Doctor),
    /// List the RDMA devices and their addresses
    Devices(devices::Devices),
    /// Show the listeners, connections and queue pairs of your processes
    Status(status::Status),
    /// Break a device, a port or a queue pair of a running process
    Inject(inject::Inject),
    /// Tell what happened to each connection in a packet capture
    Explain(explain::Explain),
    /// Print the variables that `run` sets, for a shell or a CI job
    Env(env::Env),
    /// Print a shell's completion script
    Completions(manual::Completions),
    /// Print the manual page
    Man,
    #[command(hide = true)]
    Stage(mpi::Stage),
}

fn main() -> ExitCode {
    // SAFETY: no other thread exists yet.
    unsafe { mpi::adopt_settings() };
    let Arguments { command, settings } = Arguments::parse();
    // SAFETY: no other thread exists yet.
    unsafe { settings.export() };
    if let Err(error) = ferroce::Link::from_env().map_err(Into::into).and_then(|_| offer::check()) {
        eprintln!("ferroce: {error}");
        return if matches!(command, Command::Run(_) | Command::Check(_)) {
            run::OWN_FAILURE.into()
        } else {
            ExitCode::FAILURE
        };
    }
    match command {
        Command::Run(run) => run.execute(),
        Command::Check(check) => check.execute(),
        Command::Ping(ping) => instruments::after_recording(ping.execute()),
        Command::Perf(perf) => instruments::after_recording(perf.execute()),
        Command::Stage(stage) => stage.execute(),
        Command::Doctor(doctor) => doctor.execute(),
        Command::Completions(completions) => completions.execute(Arguments::command()),
        Command::Man => manual::print_page(Arguments::command()),
        Command::Devices(devices) => devices.execute(),
        Command::Status(status) => status.execute(),
        Command::Inject(inject) => inject.execute(),
        Command::Explain(explain) => explain.execute(settings.udp_port.unwrap_or(4791)),
        Command::Env(env) => env.execute(&settings),
    }
}
