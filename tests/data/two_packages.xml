<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" os_index="0" cpuset="0x7" complete_cpuset="0x7" nodeset="0x7" complete_nodeset="0x7" allowed_cpuset="0x7" allowed_nodeset="0x7">
    <object type="Package" os_index="0" cpuset="0x3" complete_cpuset="0x3" nodeset="0x3" complete_nodeset="0x3">
      <object type="Group" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1">
        <object type="NUMANode" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1"/>
        <object type="PU" os_index="0" cpuset="0x1" complete_cpuset="0x1" nodeset="0x1" complete_nodeset="0x1"/>
        <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[10-1f]">
          <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[12-13]" pci_busid="0000:10:00.0" pci_type="0604 [0000:0000] [0000:0000] 00">
            <object type="PCIDev" pci_busid="0000:12:00.0" pci_type="0302 [0000:0000] [0000:0000] 00"/>
            <object type="PCIDev" pci_busid="0000:13:00.0" pci_type="0207 [0000:0000] [0000:0000] 00">
              <object type="OSDev" name="mlx5_0" osdev_type="3"/>
            </object>
          </object>
          <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[15-15]" pci_busid="0000:10:01.0" pci_type="0604 [0000:0000] [0000:0000] 00">
            <object type="PCIDev" pci_busid="0000:15:00.0" pci_type="0302 [0000:0000] [0000:0000] 00"/>
          </object>
        </object>
        <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[20-20]">
          <object type="PCIDev" pci_busid="0000:20:00.0" pci_type="0200 [0000:0000] [0000:0000] 00">
            <object type="OSDev" name="eth0" osdev_type="2"/>
          </object>
        </object>
      </object>
      <object type="Group" cpuset="0x2" complete_cpuset="0x2" nodeset="0x2" complete_nodeset="0x2">
        <object type="NUMANode" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x2" complete_nodeset="0x2"/>
        <object type="PU" os_index="1" cpuset="0x2" complete_cpuset="0x2" nodeset="0x2" complete_nodeset="0x2"/>
        <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[50-50]">
          <object type="PCIDev" pci_busid="0000:50:00.0" pci_type="0302 [0000:0000] [0000:0000] 00"/>
        </object>
      </object>
    </object>
    <object type="Package" os_index="1" cpuset="0x4" complete_cpuset="0x4" nodeset="0x4" complete_nodeset="0x4">
      <object type="NUMANode" os_index="2" cpuset="0x4" complete_cpuset="0x4" nodeset="0x4" complete_nodeset="0x4"/>
      <object type="PU" os_index="2" cpuset="0x4" complete_cpuset="0x4" nodeset="0x4" complete_nodeset="0x4"/>
      <object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[90-9f]">
        <object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[92-94]" pci_busid="0000:90:00.0" pci_type="0604 [0000:0000] [0000:0000] 00">
          <object type="PCIDev" pci_busid="0000:92:00.0" pci_type="0302 [0000:0000] [0000:0000] 00"/>
          <object type="PCIDev" pci_busid="0000:93:00.0" pci_type="0207 [0000:0000] [0000:0000] 00">
            <object type="OSDev" name="mlx5_1" osdev_type="3"/>
          </object>
          <object type="PCIDev" pci_busid="0000:94:00.0" pci_type="0207 [0000:0000] [0000:0000] 00">
            <object type="OSDev" name="mlx5_2" osdev_type="3"/>
          </object>
        </object>
      </object>
    </object>
  </object>
</topology>
