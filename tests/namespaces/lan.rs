//! Hosts on a switch, made of namespaces that have no name and no way out, and end with the test.

use std::{
    io::{BufRead, BufReader},
    net::{Ipv4Addr, Ipv6Addr},
    os::fd::AsFd,
    process::{Child, Command, Stdio},
};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::support::Role;

/// A process that holds new network, PID and mount namespaces.
struct Namespaces(Child);

impl Namespaces {
    fn new() -> Self {
        let mut holder = Command::new("unshare")
            .args(["--net", "--pid", "--mount-proc", "--kill-child", "sh", "-c", "echo ok; read _"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("`unshare` is installed");
        let mut line = String::new();
        BufReader::new(holder.stdout.take().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line, "ok\n", "making namespaces needs root");
        Self(holder)
    }

    fn path(&self, kind: &str) -> String {
        format!("/proc/{}/ns/{kind}", self.0.id())
    }

    /// Runs a shell script in the network namespace, and returns what it printed.
    fn run(&self, script: &str) -> String {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net={}", self.path("net"))).args(["sh", "-ec", script]);
        let output = command.output().expect("`nsenter` is installed");
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }
}

impl Drop for Namespaces {
    fn drop(&mut self) {
        let _already_gone = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub(crate) struct Lan {
    switch: Namespaces,
    hosts: u8,
}

impl Lan {
    pub(crate) fn new() -> Self {
        let switch = Namespaces::new();
        switch.run("ip link add name switch up type bridge mcast_snooping 0");
        Self { switch, hosts: 0 }
    }

    /// A new host, whose `eth0` has an IPv4 and an IPv6 address.
    pub(crate) fn host(&mut self) -> Host {
        self.hosts += 1;
        let host = Host { namespaces: Namespaces::new(), number: self.hosts };
        let (number, holder) = (host.number, host.namespaces.0.id());
        self.switch.run(&format!(
            "ip link add name port{number} up master switch type veth peer name eth0 netns {holder}"
        ));
        host.run(&format!(
            "ip link set lo up; ip link set eth0 up
             ip address add {}/24 dev eth0; ip address add {}/64 dev eth0 nodad",
            host.ipv4(),
            host.ipv6(),
        ));
        host
    }

    /// Drops every packet to and from a host, with no sign of that to any host.
    pub(crate) fn cut(&self, host: &Host) {
        self.switch.run(&format!("ip link set port{} nomaster", host.number));
    }

    pub(crate) fn mend(&self, host: &Host) {
        self.switch.run(&format!("ip link set port{} master switch", host.number));
    }
}

pub(crate) struct Host {
    namespaces: Namespaces,
    number: u8,
}

impl Host {
    pub(crate) fn ipv4(&self) -> Ipv4Addr {
        Ipv4Addr::new(192, 0, 2, self.number)
    }

    pub(crate) fn ipv6(&self) -> Ipv6Addr {
        Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, self.number.into())
    }

    pub(crate) fn run(&self, script: &str) -> String {
        self.namespaces.run(script)
    }

    /// The remote ends of its open TCP connections.
    pub(crate) fn connections(&self) -> Vec<String> {
        let listed = self.run("ss -Htn state established");
        listed.lines().filter_map(|line| Some(line.split_whitespace().last()?.to_owned())).collect()
    }

    /// Moves this thread, and the processes that it starts, onto the host's network. They share
    /// memory with each other, but not with a role that is [cast](Self::cast).
    pub(crate) fn enter(&self) {
        let network = std::fs::File::open(self.namespaces.path("net")).unwrap();
        move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
    }

    fn prefix(&self) -> [String; 4] {
        let path = |kind| self.namespaces.path(kind);
        [
            "nsenter".into(),
            format!("--net={}", path("net")),
            format!("--pid={}", path("pid_for_children")),
            format!("--mount={}", path("mnt")),
        ]
    }

    /// A program that runs on this host, and dies with it.
    #[cfg(feature = "command")]
    pub(crate) fn command(&self, program: &str) -> Command {
        let [nsenter, options @ ..] = self.prefix();
        let mut command = Command::new(nsenter);
        command.args(options).arg(program);
        command
    }

    /// A role that is played on this host.
    pub(crate) fn cast(&self, role: &Role) -> Role {
        role.prefix(self.prefix()).env("UCX_NET_DEVICES", "eth0")
    }
}
